# Sends each ticket to a team: beam-vllm run examples/triage.yaml --output triaged.csv
model: HuggingFaceTB/SmolLM2-135M-Instruct
input: tickets.csv
prompt: "Which team should take this ticket? {ticket}"
choices:
  billing: charges, invoices and refunds
  delivery: parcels that are late, lost or damaged
  repairs: products that are broken or do not work
  accounts: logging in, passwords and profiles
confidence: true
all_rows: true
