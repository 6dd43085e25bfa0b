version: "3.1"
nlu:
  - intent: greet
    examples: |
      - hello
      - hi
      - hey
      - hello there
      - hi there
      - good morning
      - hey hello
      - good evening
      - hi, good morning
      - hello again
  - intent: faq/baggage
    examples: |
      - how many bags can I bring
      - is baggage included
      - what is the baggage allowance
      - can I bring a suitcase
      - how heavy can my bag be
      - do I pay for bags
      - can I check a second bag
      - how much baggage can I bring
  - intent: faq/refund
    examples: |
      - how do I get a refund
      - can I get my money back
      - what is the refund policy
      - how long does a refund take
      - is my ticket refundable
      - when will I get my refund
      - I need a refund
      - will you refund my money
  - intent: book_flight
    examples: |
      - book a flight
      - I want to book a flight
      - book a flight to [Paris]{"entity": "city", "role": "destination"}
      - fly to [Berlin]{"entity": "city", "role": "destination"}
      - I want to fly to [Rome]{"entity": "city", "role": "destination"}
      - book a flight from [Oslo]{"entity": "city", "role": "origin"}
      - fly from [Paris]{"entity": "city", "role": "origin"} to [Oslo]{"entity": "city", "role": "destination"}
      - book a flight from [Rome]{"entity": "city", "role": "origin"} to [New York]{"entity": "city", "role": "destination"}
      - I want to fly from [Berlin]{"entity": "city", "role": "origin"} to [Lisbon]{"entity": "city", "role": "destination"}
      - fly to [Vienna]{"entity": "city", "role": "destination"} from [New York]{"entity": "city", "role": "origin"}
      - I need a flight to [Dublin]{"entity": "city", "role": "destination"}
      - book a flight to [Prague]{"entity": "city", "role": "destination"} from [Lisbon]{"entity": "city", "role": "origin"}
  - intent: inform
    examples: |
      - from [Paris]{"entity": "city", "role": "origin"}
      - from [Vienna]{"entity": "city", "role": "origin"}
      - from [Dublin]{"entity": "city", "role": "origin"}
      - to [Rome]{"entity": "city", "role": "destination"}
      - to [Oslo]{"entity": "city", "role": "destination"}
      - leaving from [Prague]{"entity": "city", "role": "origin"}
      - [MX-204817](member_number)
      - it is [MX-990012](member_number)
      - my number is [MX-135790](member_number)
      - my member number is [MX-550021](member_number)
  - lookup: city
    examples: |
      - Paris
      - Berlin
      - Rome
      - Oslo
      - New York
      - Lisbon
      - Vienna
      - Dublin
      - Prague
  - lookup: song
    examples: |
      - Paris
      - Paper Moon
  - synonym: New York
    examples: |
      - NYC
  - synonym: economy
    examples: |
      - coach
  - regex: member_number
    examples: |
      - \bMX-\d{6}\b
  - regex: greeting
    examples: |
      - \bhel+o\b
