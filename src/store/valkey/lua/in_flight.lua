
-- The steps of a reservation. This is the twin of src/algorithm/in_flight.rs.
--
-- Input  the ID's number among those that the header lists for its key (2 bytes), the estimate (double), and who
--        presents it (byte)
meters[IN_FLIGHT] = is_used[IN_FLIGHT] and function()
  local MAX_IN_FLIGHT, STEPS = 100000, 128
  -- An ID's standing is one of the stages ENDED and OPEN, or one of these.
  local UNKNOWN, FORFEITED = 0, 3
  local ENVOY, UNVERIFIED = 1, 2
  local heads, settled_ids = make_heads(), make_settled_ids()
  local hash, lone = make_reservation_hash(heads, settled_ids), make_lone_steps(heads, settled_ids)
  local change_slots, entry_of, was_settled = hash.change_slots, hash.entry_of, hash.was_settled
  local JUST_SETTLED = hash.JUST_SETTLED
  local meter = { open = hash.open, save = hash.save }

  local function deadline_for(l, time)
    local step = (l.window - l.window % STEPS) / STEPS
    local late = time + l.window + step - 1
    return late - late % step
  end

  -- All that a batch reserves under one limit has the same deadline.
  local function note_deadline(l)
    l.deadline = deadline_for(l, now)
    return l.deadline
  end

  local function remember(c, number, stage, due, estimate, reserved_at, deadline)
    c.changed[number] = pack(ENTRY, stage, due < 255 and due or 255, estimate, reserved_at, deadline)
  end

  -- A batch's reserves mostly have the same entry, so the last one is kept.
  local last_due, last_estimate, last_deadline, last_entry
  local function open_entry(due, estimate, deadline)
    if estimate ~= last_estimate or deadline ~= last_deadline or due ~= last_due then
      last_due, last_estimate, last_deadline = due, estimate, deadline
      last_entry = pack(ENTRY, OPEN, math.min(due, 255), estimate, now, deadline)
    end
    return last_entry
  end

  local function present(c, l, check, is_allowed)
    if is_allowed and c.used >= MAX_IN_FLIGHT then return end
    local number, new_deadline = check.id_number, l.deadline or note_deadline(l)
    local stage, due, estimate, reserved_at, deadline = entry_of(c, l, number)
    if stage and stage ~= ENDED and now < deadline then
      remember(c, number, REPEATED, due, estimate, reserved_at, is_allowed and new_deadline or deadline)
    else
      due = stage and due + (stage ~= ENDED and 1 or 0) or 0
      if is_allowed then
        c.changed[number] = open_entry(due, check.estimate, new_deadline)
      elseif check.presenter == ENVOY then
        remember(c, number, ENDED, due + 1, 0, 0, now)
      end
    end
    if is_allowed then change_slots(c, new_deadline, 1) end
  end

  local function withdraw(c, l, check)
    local stage, due, _, _, deadline = entry_of(c, l, check.id_number)
    if not stage or stage == ENDED or now >= deadline then return end
    if stage == REPEATED then return change_slots(c, deadline_for(l, check.taken_at), -1) end
    change_slots(c, deadline, -1)
    remember(c, check.id_number, ENDED, check.presenter == ENVOY and due + 1 or due, 0, 0, now)
  end

  -- A settled ID has no entry. Only a settle and a renewal need to tell it from a new one.
  local function settle(c, l, number, presenter)
    local stage, due, estimate, reserved_at, deadline = entry_of(c, l, number)
    if not stage then
      if was_settled(c, l, number) then return ENDED, 0, 0 end
      if presenter ~= UNVERIFIED then c.changed[number] = JUST_SETTLED end
      return UNKNOWN, 0, 0
    end
    local standing = stage == ENDED and ENDED or FORFEITED
    if stage ~= ENDED and now >= deadline then
      remember(c, number, ENDED, due, 0, 0, now)
    elseif stage ~= OPEN or due > 0 then
      remember(c, number, stage, saturating_sub(due, 1), estimate, reserved_at, deadline)
    else
      change_slots(c, deadline, -1)
      c.changed[number], standing = JUST_SETTLED, OPEN
    end
    return standing, estimate, reserved_at
  end

  local function renew(c, l, number)
    local stage, due, estimate, reserved_at, deadline = entry_of(c, l, number)
    if not stage then return was_settled(c, l, number) and ENDED or UNKNOWN, 0, 0 end
    if stage ~= OPEN or now >= deadline then return ENDED, estimate, reserved_at end
    change_slots(c, deadline, -1)
    deadline = deadline_for(l, now)
    change_slots(c, deadline, 1)
    remember(c, number, OPEN, due, estimate, reserved_at, deadline)
    return OPEN, estimate, reserved_at
  end

  -- The twin of `change_reservations` in src/store/evaluate.rs. It returns the standing, and for a
  -- settle or a renewal the estimate and the time of reserving.
  function meter.change(c, l, check, is_charged)
    local action, number = check.action, check.id_number
    -- The two usual cases come first, since each comparison takes time.
    if number and is_charged then
      c.limit = l
      present(c, l, check, true)
      return OPEN
    elseif number and action == SETTLE then
      c.limit = l
      return settle(c, l, number, check.presenter)
    elseif action == CLEAR then
      c.limit = l
      hash.clear(c)
      return UNKNOWN
    end
    if not number or action == NEVER or action == REFUND then return UNKNOWN end
    c.limit = l
    if action == RENEW then return renew(c, l, number) end
    if action == UNDO then withdraw(c, l, check) else present(c, l, check, false) end
    return (action == UNDO or action == REFUSE) and UNKNOWN or ENDED
  end

  -- Applies a call that is one reserve or one settle, if lone_reservation.lua can. It returns the slots that are
  -- then taken, and for a settle the estimate and the time of reserving.
  function meter.change_at_once(key, l, check, hits)
    local id = hash.one_of_few_ids(key, check.id_number)
    if not id then return end
    if check.action == SETTLE then return lone.settle(key, id, l) end
    if hits ~= 1 then return end
    local deadline = l.deadline or note_deadline(l)
    local most = l.ceiling < MAX_IN_FLIGHT and l.ceiling or MAX_IN_FLIGHT
    return lone.reserve(key, id, l, open_entry(0, check.estimate, deadline), deadline, most)
  end

  return meter
end
