
-- Applies a batch of calls in order. It reads each key once, and writes it once, after all else. Only
-- lone_reservation.lua writes earlier. This is the twin of src/store/evaluate.rs. general.rs reads the reply.
--
-- Reply   the time (double); each check: flags (byte); before, after, reset and wait (doubles). For calls
--         in flight, the slots that timed out replace the reset. For a settle or a renewal, the estimate
--         replaces `before`, and the time of reserving replaces the wait.

-- This is added to an action.
local HAS_RESERVATION = 16
-- Any higher role is the number of a group of quotas.
local ADVISORY = 1
-- The flags of a reading. SKIPPED is multiplied by the reason that a key of the call is unusable, and
-- STANDING by that of a reservation.
local OVER, OVER_AT_START, CHARGED, SKIPPED, STANDING = 1, 2, 4, 8, 32

local made = {}
for index = 1, #limits do
  local algorithm = limits[index].algorithm
  made[algorithm] = made[algorithm] or meters[algorithm]()
  limits[index].meter = made[algorithm]
end

-- Finds whether a check is over, and changes nothing but the counter's projected use.
local function project(check)
  local c, action, hits = check.counter, check.action, check.hits
  local used, capacity = c.projected or c.used, check.limit.ceiling
  local wanted = used + hits
  local over = action <= NEVER and wanted > capacity
  if action <= STOP_INCREMENT or action <= NEVER and not over then
    c.projected = wanted
  elseif action == REFUND then
    c.projected = math.max(used - hits, c.floor or 0)
  end
  check.start, check.wanted = c.used, wanted
  check.over, check.over_at_start = over, over and c.used + hits > capacity
  return over
end

-- Whether the first `count` checks refuse their call, going by their field `over` or `over_at_start`.
local function refuses(checks, count, field)
  local is_spent = {}
  for index = 1, count do
    local role, over = checks[index].role, checks[index][field]
    if role == ENFORCED then
      if over then return true end
    elseif role ~= ADVISORY then
      is_spent[role] = is_spent[role] or over
    end
  end
  for _, spent in pairs(is_spent) do
    if not spent then return false end
  end
  return next(is_spent) ~= nil
end

-- Carries out a refund, an undo or a clear.
local function give_back(check)
  local c, l, action = check.counter, check.limit, check.action
  local meter = l.meter
  local is_log = meter == made[SLIDING_LOG]
  if action == UNDO then
    meter.undo(c, l, check.hits, check.taken_at)
  elseif action == REFUND then
    meter.refund(c, l, check.hits)
  elseif is_log then
    meter.refund(c, l, c.used)
  end
  -- An empty counter is not stored, so it must start afresh for the next check too.
  if (c.used == 0 or action == CLEAR) and not is_log then
    for field, value in pairs(meter.open(c.key, false, l)) do c[field] = value end
  end
  c.limit = l
end

-- Carries out a check on calls in flight, and returns its reading. `needed` is the room that a repeat needs.
local function apply_to_slots(check, c, l, flags, is_charged, needed)
  local before, timed_out = c.used, c.timed_out
  if timed_out > 0 then c.timed_out = 0 end
  local standing, estimate, reserved_at = l.meter.change(c, l, check, is_charged)
  flags = flags + STANDING * standing
  if estimate then return pack('<Bdddd', flags, estimate, c.used, timed_out, reserved_at) end
  local after = c.used
  local wait = after + needed > l.ceiling and check.action <= NEVER and 1e6 or 0
  return pack('<Bdddd', is_charged and flags + CHARGED or flags, before, after, timed_out, wait)
end

-- The readings of the calls that have been written already, by their place in the reply. If the evaluation starts
-- again, they must not be applied twice.
local written = {}

-- Carries out a call that is one reserve or one settle without opening its counter. Returns its reading, or nothing.
local function apply_at_once(check, key, l, hits, place)
  if written[place] or unusable[key] then return written[place] end
  local after, estimate, reserved_at = l.meter.change_at_once(key, l, check, hits)
  if estimate then
    written[place] = pack('<Bdddd', STANDING * OPEN, estimate, after, 0, reserved_at)
  elseif after then
    written[place] = pack('<Bdddd', CHARGED + STANDING * OPEN, after - 1, after, 0, after >= l.ceiling and 1e6 or 0)
  end
  return written[place]
end

-- Carries out a check whose call has its verdict, and returns its reading.
local function apply(check, refused, refused_at_start)
  local c, l, action, hits, over = check.counter, check.limit, check.action, check.hits, check.over
  local meter, before, capacity = l.meter, c.used, l.capacity
  local flags = check.over_at_start and OVER_AT_START or 0
  c.projected = false
  local is_charged = action == ALWAYS or action == IF_ALLOWED and not (refused or over)
    or action == STOP_INCREMENT and (check.over_at_start or not refused_at_start)
    or action == WITH_THE_CALL and not refused
  -- A repeat of the call also needs room for its earlier hits on this counter.
  local needed = check.wanted - (is_charged and check.start or before)
  if needed < hits then needed = hits end

  if meter.change then
    return apply_to_slots(check, c, l, over and flags + OVER or flags, is_charged, needed)
  elseif action > NEVER then
    if hits > 0 and action < CLEAR or action == CLEAR then give_back(check) end
    return pack('<Bdddd', flags, before, c.used, meter.reset(c, l, 0), 0)
  end
  if not is_charged then
    if action == STOP_INCREMENT then over = before > l.ceiling end
    if over and action >= IF_ALLOWED and action < NEVER then c.refused_under = l end
  else
    flags = flags + CHARGED
    if hits > 0 then
      meter.take(c, l, hits)
      c.limit = l
    end
  end
  local reset = meter.reset(c, l, over and capacity - (is_charged and hits or needed) or 0)
  local room = needed + (c.left_out or 0)
  local wait = c.used + room > l.ceiling and meter.reset(c, l, capacity - room) or 0
  if over and action >= IF_ALLOWED and check.role == ENFORCED then c.left_out = room - needed + hits end
  if check.role > ADVISORY then check.needed, check.after = needed, c.used end
  return pack('<Bdddd', over and flags + OVER or flags, before, c.used, reset, wait)
end

-- One quota with room lets a call pass, so its wait must allow for the call's later hits on its counter.
local function with_final_wait(check, reading)
  local c, l, needed = check.counter, check.limit, check.needed
  check.needed = nil
  if c.used <= check.after or c.used + needed <= l.ceiling then return reading end
  return string.sub(reading, 1, -9) .. pack('<d', l.meter.reset(c, l, l.capacity - needed))
end

-- Returns the counter of the key at this position, or nothing if the key is unusable.
local function open_counter(counters, key, l)
  if not unusable[keys[key]] then counters[key] = l.meter.open(keys[key], values[key], l) end
  return counters[key]
end

-- Notes where the input describes a counter's ledger, and makes sure that its hash can be used.
local function open_ledger(c, position)
  local hash = keys[unpack_bytes('<H', input, position)]
  if unusable[hash] then malformed(c.key, unusable[hash]) end
  read_hash(c.key, 'HGET', hash, '!')
  c.ledger_at, c.used_before = position, c.used
end

-- Carries out a call whose `count` checks have been projected, and puts their readings after the
-- `earlier` pieces of `reply`. A call that has a `problem` with a key changes nothing.
local function finish_call(checks, count, any_over, problem, reply, earlier)
  local refused = any_over and not problem and refuses(checks, count, 'over')
  local refused_at_start = refused and refuses(checks, count, 'over_at_start')
  for index = 1, count do
    local check = checks[index]
    if problem then
      if check.counter then check.counter.projected = false end
      reply[earlier + index] = pack('<Bdddd', check.counter and 0 or SKIPPED * problem, 0, 0, 0, 0)
    else
      reply[earlier + index] = apply(check, refused, refused_at_start)
    end
  end
  for index = 1, count do
    local check = checks[index]
    if check.needed then reply[earlier + index] = with_final_wait(check, reply[earlier + index]) end
    if any_over and check.counter then check.counter.left_out = nil end
  end
end

-- Works through every call without writing. Returns the counters, and the pieces of the reply.
local function evaluate()
  local counters, reply, replies = {}, { pack('<d', now) }, 1
  -- The checks of the call that is being read. Their tables are used again for the next call.
  local checks, count, any_over, problem = {}, 0, false, false
  local position, input_length = 1, #input
  while position <= input_length do
    count = count + 1
    local check = checks[count]
    if not check then
      check = { counter = false, limit = false, action = 0, role = 0, hits = 0, start = 0, wanted = 0, over = false }
      checks[count] = check
    end
    local key, limit, left, flagged_action, role, hits, after = unpack_bytes(CHECK, input, position)
    position = after
    local l, c, action = limits[limit], counters[key], flagged_action % HAS_RESERVATION
    check.action = action
    if action == UNDO then check.taken_at, position = unpack_bytes('<d', input, position) end
    local reading
    if flagged_action > HAS_LEDGER then
      c = c or open_counter(counters, key, l)
      if c and not c.ledger_at then open_ledger(c, position) end
      position = after_ledger(position)
    elseif flagged_action > HAS_RESERVATION then
      check.id_number, check.estimate, check.presenter, position = unpack_bytes('<HdB', input, position)
      local is_lone = count == 1 and left == 0 and (action == SETTLE or action == WITH_THE_CALL)
      if not c then
        reading = is_lone and apply_at_once(check, keys[key], l, hits, replies + 1)
        c = not reading and open_counter(counters, key, l)
      end
      -- Nothing can refuse a call that is only a settle, or only a reserve that fits.
      if is_lone and c and (action == SETTLE or c.used + hits <= l.ceiling) then
        reading = apply_to_slots(check, c, l, 0, action == WITH_THE_CALL, hits)
      end
    else
      c = c or open_counter(counters, key, l)
      if check.id_number then check.id_number = false end
    end

    if reading then
      replies, count = replies + 1, 0
      reply[replies] = reading
    else
      check.counter, check.limit, check.role, check.hits = c, l, role, hits
      if c then any_over = project(check) or any_over else problem = unusable[keys[key]] end
      if left == 0 then
        finish_call(checks, count, any_over, problem, reply, replies)
        replies, count, any_over, problem = replies + count, 0, false, false
      end
    end
  end
  return counters, reply
end

-- A log's entries are read only when needed, so a malformed one can turn up at any point.
local succeeded, counters, reply
repeat
  found_malformed = false
  succeeded, counters, reply = pcall(evaluate)
  if not succeeded and not found_malformed then error(counters, 0) end
until succeeded

-- When it is out of memory, Valkey refuses a script's first write and no other, unless that write
-- frees memory. On a slot that is moving, it refuses a key once that is deleted. So expiries and
-- deletes come last.
local emptied, refusing, write_count, write_row = {}, {}, nil, nil
for index = 1, counter_count do
  local c = counters[index]
  if c and c.limit then
    local l = c.limit
    if c.used > 0 or l.meter.change then l.meter.save(c, l) else emptied[#emptied + 1] = c.key end
    if c.ledger_at then
      if not write_row then write_count, write_row = make_ledger() end
      if not (c.used_before > 0 and write_count(c.ledger_at, c.key, l, c.ends, c.used)) then
        write_row(c.ledger_at, c.key, l, c.ends, c.used_before, c.used)
      end
    end
  elseif c and c.refused_under and c.used > 0 and c.refused_under.meter.keep then
    refusing[#refusing + 1] = c
  end
end
for index = 1, #refusing do refusing[index].refused_under.meter.keep(refusing[index], refusing[index].refused_under) end
for index = 1, #emptied do call('DEL', emptied[index]) end

return table.concat(reply)
