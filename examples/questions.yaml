# Asks several things about each ticket: beam-vllm run examples/questions.yaml --output sorted.csv
model: HuggingFaceTB/SmolLM2-135M-Instruct
input: tickets.csv
prompt: "{ticket}"
questions:
  topic:
    prompt: Which team should take it?
    choices: [billing, delivery, repairs, accounts]
    confidence: true
  urgent: {prompt: "Is it urgent?", choices: [yes, no]}
  refund:
    when: {topic: billing}
    prompt: Does the customer want money back?
    choices: [yes, no]
  reply: {prompt: "Draft a short reply from the {topic} team.", max_tokens: 40}
