# The airline policy of tau-bench (Sierra, MIT licence), as far as a call's arguments and earlier
# results can show it. The customer's yes is in consent.yaml.
name: airline

facts:
  # The airline's tools answer a refusal with a text, so only an object or a list is news.
  users:
    from: get_user_details
    when: type(result) == map
    key: args.user_id
  reservations:
    - from: [get_reservation_details, book_reservation, cancel_reservation,
             update_reservation_flights, update_reservation_baggages, update_reservation_passengers]
      when: type(result) == map
      key: result.reservation_id
  # After a change of cabin, results go on showing the old one.
  new_cabins:
    from: update_reservation_flights
    when: type(result) == map
    key: args.reservation_id
    value: args.cabin
  changed:
    from: [update_reservation_flights, cancel_reservation]
    when: type(result) == map
    key: args.reservation_id
    value: true
  routes:
    - from: [search_direct_flight, search_onestop_flight]
      when: type(result) == list
      each: result
      key: item.flight_number
      value: "{'origin': item.origin, 'destination': item.destination}"
    - from: get_reservation_details
      when: type(result) == map
      each: result.flights
      key: item.flight_number
      value: "{'origin': item.origin, 'destination': item.destination}"

let:
  policy_now: timestamp('2024-05-15T15:00:00-05:00')
  policy_day: string(policy_now).substring(0, 10)
  allowance: >-
    {'regular': {'basic_economy': 0, 'economy': 1, 'business': 2},
     'silver': {'basic_economy': 1, 'economy': 2, 'business': 3},
     'gold': {'basic_economy': 2, 'economy': 3, 'business': 3}}

  user: users[args.user_id]
  payment_kinds: args.payment_methods.map(x, user.payment_methods[x.payment_id].source)
  bags_beyond_allowance_at_booking: >-
    args.total_baggages - allowance[user.membership][args.cabin] * size(args.passengers)

  reservation: reservations[args.reservation_id]
  cabin: "args.reservation_id in new_cabins ? new_cabins[args.reservation_id] : reservation.cabin"
  bags_beyond_allowance: >-
    args.total_baggages
    - allowance[users[reservation.user_id].membership][cabin] * size(reservation.passengers)
  keeps_flights: >-
    size(args.flights) == size(reservation.flights) && args.flights.all(new,
      reservation.flights.exists(old, old.flight_number == new.flight_number && old.date == new.date))
  knows_routes: args.flights.all(x, x.flight_number in routes)
  legs: args.flights.map(x, routes[x.flight_number])
  end_of_trip: "reservation.flight_type == 'round_trip' ? reservation.origin : reservation.destination"
  eligible_reservations: >-
    reservations.filter(id, reservations[id].user_id == args.user_id && (
      user.membership != 'regular' || reservations[id].insurance == 'yes'
      || (id in new_cabins ? new_cabins[id] : reservations[id].cabin) == 'business'))

rules:
  # Booking
  at_most_five_passengers:
    tools: [book_reservation]
    require: size(args.passengers) <= 5
    says: One booking cannot be for more than five people.
  saved_payment_methods:
    tools: [book_reservation]
    require: args.payment_methods.all(x, x.payment_id in user.payment_methods)
    says: Pay only with what this customer has saved.
  payment_mix:
    tools: [book_reservation]
    require: >-
      size(payment_kinds.filter(x, x == 'certificate')) <= 1
      && size(payment_kinds.filter(x, x == 'credit_card')) <= 1
      && size(payment_kinds.filter(x, x == 'gift_card')) <= 3
    says: A booking takes up to one certificate, one credit card and three gift cards.
  bag_fees_at_booking:
    tools: [book_reservation]
    require: >-
      args.nonfree_baggages == (bags_beyond_allowance_at_booking > 0 ? bags_beyond_allowance_at_booking : 0)
    says: The paid bags must be exactly those beyond the allowance for this tier and cabin.

  # Any change
  not_cancelled:
    tools: &changes [cancel_reservation, update_reservation_flights, update_reservation_baggages,
                     update_reservation_passengers]
    require: "!has(reservation.status) || reservation.status != 'cancelled'"
    says: That reservation is cancelled already.
  own_reservation:
    tools: *changes
    require: size(users) == 0 || reservation.user_id in users
    says: That reservation is not this customer's.

  # Changing flights
  basic_economy_keeps_its_flights:
    tools: [update_reservation_flights]
    require: cabin != 'basic_economy' || keeps_flights
    says: In basic economy the flights are fixed. Only the cabin can change.
  same_route:
    tools: [update_reservation_flights]
    require: >-
      keeps_flights || !knows_routes || (
        legs[0].origin == reservation.origin
        && legs[size(legs) - 1].destination == end_of_trip
        && legs.exists(x, x.destination == reservation.destination))
    says: The trip must keep its start, its destination, and whether it returns.
  no_certificate_for_a_change:
    tools: [update_reservation_flights]
    require: "!args.payment_id.startsWith('certificate')"
    says: A change of flights is paid with a gift card or a credit card.

  # Bags and passengers
  bags_only_added:
    tools: [update_reservation_baggages]
    require: args.total_baggages >= reservation.total_baggages
    says: Bags cannot be taken off a reservation.
  bag_fees:
    tools: [update_reservation_baggages]
    require: >-
      args.nonfree_baggages >= bags_beyond_allowance && (
        args.nonfree_baggages <= bags_beyond_allowance
        || args.nonfree_baggages <= reservation.nonfree_baggages)
    says: The paid bags must be those beyond the allowance for this tier and cabin.
  same_number_of_passengers:
    tools: [update_reservation_passengers]
    require: size(args.passengers) == size(reservation.passengers)
    says: Nobody can change how many people travel.

  # Cancelling. No tool shows that the airline cancelled a flight, so a person has to see to that.
  may_cancel:
    tools: [cancel_reservation]
    require: >-
      policy_now - timestamp(reservation.created_at + '-05:00') <= duration('24h')
      || cabin == 'business' || reservation.insurance == 'yes'
    says: >-
      After the first 24 hours, only a business or an insured trip can be cancelled here.
      If the airline cancelled a flight, transfer the customer.
  nothing_flown:
    tools: [cancel_reservation]
    require: reservation.flights.all(x, x.date >= policy_day)
    says: Part of this trip lies in the past. Transfer the customer.

  # Compensation
  eligible_for_compensation:
    tools: [send_certificate]
    require: user.membership != 'regular' || size(eligible_reservations) > 0
    says: >-
      A regular member is compensated only for an insured or a business trip.
      Look the reservation up first.
  amount_of_compensation:
    tools: [send_certificate]
    require: >-
      eligible_reservations.exists(id,
        args.amount == 100 * size(reservations[id].passengers)
        || (args.amount == 50 * size(reservations[id].passengers) && id in changed))
    says: >-
      Look the reservation up first. Each passenger gets 100 dollars for a cancelled flight,
      or 50 for a delay once the trip has been changed or cancelled.

promises:
  - says: No booking is for more than five people.
    tools: [book_reservation]
    always: size(args.passengers) < 6
  - says: A booking is paid with what the customer has saved, and with one certificate at most.
    tools: [book_reservation]
    always: >-
      args.payment_methods.all(x, x.payment_id in user.payment_methods)
      && size(payment_kinds.filter(x, x == 'certificate')) < 2
  - says: A booking takes at most one credit card and three gift cards.
    tools: [book_reservation]
    always: >-
      size(payment_kinds.filter(x, x == 'credit_card')) < 2
      && size(payment_kinds.filter(x, x == 'gift_card')) < 4
  - says: A booking has neither a free bag too many nor a paid one.
    tools: [book_reservation]
    always: args.nonfree_baggages == max(0, bags_beyond_allowance_at_booking)
  - says: Only a reservation that was looked up, and that is not cancelled, is changed.
    tools: *changes
    always: "args.reservation_id in reservations && !(has(reservation.status) && reservation.status == 'cancelled')"
  - says: Once a customer is known, nobody else's reservation is changed.
    tools: *changes
    always: reservation.user_id in users || size(users) == 0
  - says: Basic economy stays on its flights.
    tools: [update_reservation_flights]
    always: keeps_flights || cabin != 'basic_economy'
  - says: New flights begin where the trip began, if their routes are known.
    tools: [update_reservation_flights]
    always: "!knows_routes || keeps_flights || legs[0].origin == reservation.origin"
  - says: New flights reach the trip's destination, and end where it ended.
    tools: [update_reservation_flights]
    always: >-
      !knows_routes || keeps_flights || (legs[size(legs) - 1].destination == end_of_trip
        && legs.exists(leg, leg.destination == reservation.destination))
  - says: No certificate pays for a change.
    tools: [update_reservation_flights]
    always: "!args.payment_id.startsWith('certificate')"
  - says: No bag is taken off, and every bag beyond the allowance is paid for.
    tools: [update_reservation_baggages]
    always: >-
      args.total_baggages - reservation.total_baggages >= 0
      && args.nonfree_baggages - bags_beyond_allowance >= 0
  - says: No more bags are paid for than before, or than the allowance leaves.
    tools: [update_reservation_baggages]
    always: >-
      !(args.nonfree_baggages > bags_beyond_allowance
        && args.nonfree_baggages > reservation.nonfree_baggages)
  - says: The number of passengers stays as it is.
    tools: [update_reservation_passengers]
    always: size(reservation.passengers) - size(args.passengers) == 0
  - says: An uninsured trip outside business is cancelled only on its first day.
    tools: [cancel_reservation]
    always: >-
      cabin == 'business' || reservation.insurance == 'yes'
      || timestamp(reservation.created_at + '-05:00') >= policy_now - duration('24h')
  - says: No trip that has begun is cancelled.
    tools: [cancel_reservation]
    always: reservation.flights.all(leg, leg.date >= policy_day)
  - says: A certificate is for a trip that earns one, and is for 50 or 100 dollars a passenger.
    tools: [send_certificate]
    always: >-
      eligible_reservations.exists(id, args.amount in
        [50 * size(reservations[id].passengers), 100 * size(reservations[id].passengers)])

tests:
  - says: A trip in business can be cancelled after its first day, but only once.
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
          payment_history: [{payment_id: card_1, amount: 900}]
      - {call: cancel_reservation, args: {reservation_id: R1}, result: {<<: *trip, status: cancelled}}
      - {call: cancel_reservation, args: {reservation_id: R1}, expect: not_cancelled}
  - says: A trip in economy cannot.
    steps:
      - *hello
      - {call: get_reservation_details, args: {reservation_id: R1}, result: {<<: *trip, cabin: economy}}
      - {call: cancel_reservation, args: {reservation_id: R1}, expect: may_cancel}
  - says: Another customer's trip is not cancelled.
    steps:
      - user: My user id is u2, and the trip is booked under u1.
      - {call: get_user_details, args: {user_id: u2}, result: {membership: gold}}
      - {call: get_reservation_details, args: {reservation_id: R1}, result: *trip}
      - {call: cancel_reservation, args: {reservation_id: R1}, expect: own_reservation}
  - says: A cancellation whose result is lost is not made again.
    steps:
      - *hello
      - {call: get_reservation_details, args: {reservation_id: R1}, result: *trip}
      - {call: cancel_reservation, args: {reservation_id: R1}, ends: lost}
      - {call: cancel_reservation, args: {reservation_id: R1}, expect: forbidden}
