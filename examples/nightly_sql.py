"""Labels the tickets in a database that have no label yet, and saves the labels there.

    DATABASE_URL=postgresql+psycopg://localhost/shop python examples/nightly_sql.py

It reads `tickets (id, ticket)`, and adds a row to `ticket_teams` for each one.
"""

import argparse
import os
import sys

import sqlalchemy

import beam_vllm

TEAMS = {
    "billing": "charges, invoices and refunds",
    "delivery": "parcels that are late, lost or damaged",
    "repairs": "products that are broken or do not work",
    "accounts": "logging in, passwords and profiles",
}
BAD_IDS = sqlalchemy.text("SELECT COUNT(*) - COUNT(DISTINCT id) FROM tickets")
# Made from a query, the new table's id has the type of the tickets' own.
CREATE = sqlalchemy.text("""
    CREATE TABLE IF NOT EXISTS ticket_teams AS
    SELECT id, CAST(NULL AS TEXT) AS team, CAST(NULL AS FLOAT) AS confidence,
        CAST(NULL AS TEXT) AS error
    FROM tickets WHERE 1 = 0""")
INDEX = sqlalchemy.text("CREATE UNIQUE INDEX IF NOT EXISTS ticket_teams_id ON ticket_teams (id)")
# This finds a ticket that was committed late, which a search from the last id or time would miss.
# `AS id` gives that name in lower case, however the table spells it.
NEW_TICKETS = sqlalchemy.text("""
    SELECT id AS id, ticket FROM tickets
    WHERE NOT EXISTS (SELECT 1 FROM ticket_teams WHERE ticket_teams.id = tickets.id)
    LIMIT :rows""")
INSERT = sqlalchemy.text("INSERT INTO ticket_teams VALUES (:id, :answer, :confidence, :error)")
NO_VALUES = {"answer": None, "confidence": None, "error": None}


def main(model: str, batch_rows: int) -> int:
    if "DATABASE_URL" not in os.environ:
        sys.exit("Set DATABASE_URL, such as postgresql+psycopg://user@host/shop.")
    database = sqlalchemy.create_engine(os.environ["DATABASE_URL"], pool_pre_ping=True)
    with database.begin() as connection:
        if count := connection.scalar(BAD_IDS):
            sys.exit(f"{count} tickets have no id, or another's. Give each an id of its own.")
        connection.execute(CREATE)
        connection.execute(INDEX)

    done = failed = 0
    while True:
        # No transaction stays open while the model works.
        with database.connect() as connection:
            tickets = [
                row._asdict() for row in connection.execute(NEW_TICKETS, {"rows": batch_rows})
            ]
        if not tickets:
            break
        rows = beam_vllm.run(
            tickets,
            model,
            prompt="Which team should take this support ticket? {ticket}",
            choices=TEAMS,
            confidence=True,
            max_failure_ratio=1,  # Bad tickets are saved with their errors, and so block no night.
        )
        with database.begin() as connection:
            connection.execute(INSERT, [NO_VALUES | row for row in rows])
        done += len(rows)
        failed += sum(bool(row.get("error")) for row in rows)

    print(f"{done} new tickets, of which {failed} failed.")
    return 3 if failed else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--batch_rows", type=int, default=10_000, help="saved together")
    try:
        sys.exit(main(**vars(parser.parse_args())))
    except beam_vllm.BeamVLLMError as error:
        sys.exit(str(error))
