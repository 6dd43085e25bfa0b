version: "3.1"
intents: [greet, book_flight, inform, faq, choose_seat]
entities:
  - city:
      roles: [origin, destination]
  - member_number
  - seat
slots:
  origin:
    type: text
    influence_conversation: false
    mappings:
      - {type: from_entity, entity: city, role: origin}
  destination:
    type: text
    influence_conversation: false
    mappings:
      - {type: from_entity, entity: city, role: destination}
  member_number:
    type: text
    influence_conversation: false
    mappings:
      - {type: from_entity, entity: member_number}
  seat:
    type: text
    influence_conversation: false
    mappings:
      - {type: from_entity, entity: seat}
forms:
  flight_form:
    required_slots: [origin, destination, member_number]
responses:
  utter_greet:
    - text: Which seat do you prefer?
      buttons:
        - {title: Window, payload: '/choose_seat{{"seat": "window"}}'}
  utter_seat:
    - text: "Seat: {seat}."
  utter_faq/baggage:
    - text: One bag is included.
  utter_faq/refund:
    - text: Refunds take a week.
  utter_ask_origin:
    - text: From where?
  utter_ask_destination:
    - text: To where?
  utter_ask_member_number:
    - text: What is your member number?
  utter_booked:
    - text: Booked {origin} to {destination} for {member_number}.
