# More of the airline policy of tau-bench (Sierra, MIT licence): the customer's yes, and what the
# agent may read and say. Use it together with policy.yaml, whose facts and lets it reads.
name: consent

lasts: conversation
initial: serving
states:
  serving:
    accepting: true
    tools: [get_user_details, get_reservation_details, list_all_airports, search_direct_flight,
            search_onestop_flight, calculate, think, book_reservation, cancel_reservation,
            update_reservation_flights, update_reservation_baggages, update_reservation_passengers,
            send_certificate, transfer_to_human_agents]
  transferred:
    accepting: true
    tells_user: "'A colleague will take over from here.'"
transitions:
  - {source: serving, trigger: transfer_to_human_agents, dest: transferred}

facts:
  fares:
    from: [search_direct_flight, search_onestop_flight]
    when: type(result) == list
    each: result
    key: "item.flight_number + ' on ' + (has(item.date) ? item.date : args.date)"
    value: item.prices

let:
  itinerary: args.flights.map(x, x.flight_number + ' on ' + x.date)
  cabin_name: args.cabin.replace('_', ' ')
  travellers: >-
    args.passengers.map(x, x.first_name + ' ' + x.last_name + ' (born ' + x.dob + ')').join(', ')
  booked: reservation.flights.map(x, x.flight_number + ' on ' + x.date)
  # A flight that is kept in its cabin keeps its price. The airline goes by the cabin that its
  # results show, even after a change.
  new_fare: >-
    sum(itinerary.map(leg, args.cabin == reservation.cabin && leg in booked
      ? reservation.flights.filter(x, x.flight_number + ' on ' + x.date == leg)[0].price
      : fares[leg][args.cabin]))
  fare_difference: (new_fare - sum(reservation.flights.map(x, x.price))) * size(reservation.passengers)
  bag_fee: 50 * max(0, args.nonfree_baggages - reservation.nonfree_baggages)

confirm:
  book_reservation: >-
    'Book ' + itinerary.join(', ') + ' in ' + cabin_name + ', ' + args.flight_type.replace('_', ' ')
    + ' from ' + args.origin + ' to ' + args.destination + ', for ' + travellers
    + '. Checked bags: ' + string(args.total_baggages)
    + (args.insurance == 'yes' ? '. With' : '. Without') + ' travel insurance. You pay '
    + args.payment_methods.map(x, '$' + string(x.amount) + ' with ' + x.payment_id).join(' and ') + '.'
  update_reservation_flights: >-
    'Change reservation ' + args.reservation_id + ' to ' + itinerary.join(', ') + ' in ' + cabin_name
    + (fare_difference < 0
      ? '. You get $' + string(-fare_difference) + ' back on '
      : '. You pay $' + string(fare_difference) + ' with ')
    + args.payment_id + '.'
  update_reservation_baggages: >-
    'Set the checked bags of reservation ' + args.reservation_id + ' to ' + string(args.total_baggages)
    + '. You pay $' + string(bag_fee) + ' with ' + args.payment_id + '.'
  update_reservation_passengers: >-
    'Set the passengers of reservation ' + args.reservation_id + ' to ' + travellers + '.'
  cancel_reservation: >-
    'Cancel all of reservation ' + args.reservation_id + ': ' + booked.join(', ') + '. You get $'
    + string(sum(reservation.payment_history.map(x, x.amount)))
    + ' back the way you paid, after five to seven working days.'
  send_certificate: "'Send you a travel certificate for $' + string(args.amount) + '.'"

rules:
  one_call_at_a_time:
    tools: ["*"]
    require: size(calls) == 1
    says: Make a single call, and wait for its result.
  no_text_beside_a_call:
    about: text
    require: size(calls) == 0
    says: Either call a tool or write to the customer.

  # Who is asking
  id_from_the_customer:
    tools: [get_user_details, book_reservation, send_certificate]
    require: user_said(args.user_id)
    says: Ask the customer for their user id.
  one_customer:
    tools: [get_user_details]
    require: size(users) == 0 || args.user_id in users
    says: This conversation is with another customer.
  own_data:
    about: result
    tools: [get_reservation_details]
    require: type(result) != map || user_said(result.user_id)
    says: The customer has not given the user id that this reservation belongs to. Ask for theirs.

  # The quote for a booking names what is paid, so that must be the price.
  price_of_booking:
    tools: [book_reservation]
    require: >-
      sum(args.payment_methods.map(x, x.amount)) == 50 * args.nonfree_baggages
      + size(args.passengers) * (sum(itinerary.map(leg, fares[leg][args.cabin]))
        + (args.insurance == 'yes' ? 30 : 0))
    says: >-
      The payments must add up to each passenger's fares, 30 dollars each for insurance if it is
      wanted, and 50 for each paid bag.

tests:
  - says: A cancellation is quoted with its flights and all that was paid.
    steps:
      - &hello {user: My user id is u1.}
      - call: get_reservation_details
        args: {reservation_id: R1}
        result: &trip
          reservation_id: R1
          user_id: u1
          cabin: business
          insurance: "no"
          created_at: 2024-05-01T09:00:00
          flights: [{flight_number: F1, origin: AAA, destination: BBB, date: 2024-05-20}]
          payment_history: [{payment_id: card_1, amount: 900}, {payment_id: gift_1, amount: 50}]
      - call: cancel_reservation
        args: {reservation_id: R1}
        expect: confirmation
        quote: >-
          Cancel all of reservation R1: F1 on 2024-05-20. You get $950 back the way you paid, after
          five to seven working days.
  - says: The model is not shown another customer's reservation.
    steps:
      - *hello
      - {call: get_reservation_details, args: {reservation_id: R1}, result: {<<: *trip, user_id: u2},
         expect: own_data}
  - says: The model looks up only the customer who gave their id, and no second one.
    steps:
      - {call: get_user_details, args: {user_id: u1}, expect: id_from_the_customer}
      - *hello
      - {call: get_user_details, args: {user_id: u1}, result: {membership: gold}}
      - user: Look at u2 as well.
      - {call: get_user_details, args: {user_id: u2}, expect: one_customer}
  - says: No tool runs after a transfer.
    steps:
      - {call: transfer_to_human_agents, args: {summary: A complaint.}}
      - {call: list_all_airports, expect: forbidden}
