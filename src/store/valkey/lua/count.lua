
-- Applies a batch of calls in order. It only decides what is charged, and writes the new state: each key is read
-- once, and written once, after all else. counting.rs works out the answers from what was stored before.
--
-- Input  each check: its key, its limit, and the checks left in its call (2 bytes each); action (byte); role
--        (2 bytes); hits (double). An undo or an add goes on with the take's time, and a raise with its two figures
--        of credit. A swap comes first in its call. Its hits are when its value expires, and the expected and the
--        new value follow
-- Reply  each key's value as it was; the time (double); each unusable key's position (2 bytes) and why (byte); the
--        logs' readings; and the store's error, if it was too full to write anything

local limits = {}
for index = 1, limit_count do
  local l = {
    meter = 0, alignment = 0, change = 0, rate = 0, capacity = 0, ceiling = 0, window = 0, credit = 0, pinned_end = 0,
    first = 0, second = 0, third = 0, changed = 0, run_on = 0,
  }
  l.meter, l.alignment, l.change, l.rate, l.capacity, l.ceiling, l.window, l.credit, l.pinned_end,
    l.first, l.second, l.third, l.changed, l.run_on, limits_at = unpack_bytes('<BBBddddddddddd', header, limits_at)
  limits[index], l.meter = l, meters[l.meter]
end

-- These go by a key's position. A counter that has changed has the limit of that change in `limit`.
local counters, swapped = {}, {}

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

-- Finds whether a check is over. `projected` is what its counter comes to if the call's earlier checks go through.
local function project(checks, index)
  local check = checks[index]
  local c, l, action, hits = check.counter, check.limit, check.action, check.hits
  local used = c.used
  for earlier = index - 1, 1, -1 do
    if checks[earlier].counter == c then
      used = checks[earlier].projected
      break
    end
  end
  local ceiling = (l.credit > 0 or c.credit_spent) and l.meter.ceiling(c, l) or l.ceiling
  local pool
  if l.meter.share_ceiling then
    pool = index > 1 and checks[index - 1].limit.meter == meters[4] and checks[index - 1]
    ceiling = l.meter.share_ceiling(c, l, pool and pool.wanted - pool.hits or 0)
  end
  local wanted = used + hits
  local over = action <= NEVER and wanted > ceiling
  if action <= STOP_INCREMENT or action <= NEVER and not over then
    used = wanted
  elseif action == REFUND then
    used = math.max(used - hits, c.floor or 0)
  end
  if pool and over then pool.over = true end
  check.start, check.wanted, check.projected = c.used, wanted, used
  check.over, check.over_at_start = over, over and c.used + hits > ceiling
  return over
end

-- Carries out a check that is not a take.
local function correct(check, c, l)
  local meter, action, hits = l.meter, check.action, check.hits
  if action == RAISE then
    meter.raise(c, hits, check.from_credit, check.credit_spent)
  elseif hits == 0 and action ~= CLEAR then
    return
  elseif action == UNDO then
    meter.undo(c, l, hits, check.taken_at)
  elseif action == ADD then
    meter.add(c, l, hits, check.taken_at)
  elseif action == REFUND then
    meter.refund(c, l, hits)
  elseif action == RETURN_CREDIT then
    meter.return_credit(c, hits)
  elseif action == SPEND_CREDIT then
    meter.spend_earlier_credit(c, l, hits)
  end
  -- An empty counter is not stored, so it must start afresh for the next check too.
  if action == CLEAR or c.used == 0 then meter.clear(c, l) end
  c.limit = l
end

local function apply_call(checks, count)
  local any_over = false
  for index = 1, count do any_over = project(checks, index) or any_over end
  local refused = any_over and refuses(checks, count, 'over')
  local refused_at_start = refused and refuses(checks, count, 'over_at_start')
  for index = 1, count do
    local check = checks[index]
    local c, l, action = check.counter, check.limit, check.action
    local before = c.used
    local is_charged = action == ALWAYS or action == IF_ALLOWED and not (refused or check.over)
      or action == STOP_INCREMENT and (check.over_at_start or not refused_at_start)
      or action == WITH_THE_CALL and not refused
    if is_charged and check.hits > 0 then
      l.meter.take(c, l, check.hits)
      c.limit = l
    elseif action > NEVER then
      correct(check, c, l)
    elseif check.over and action < NEVER and l.meter.keep then
      c.refused_under = l
    end
    if l.meter.report then l.meter.report(checks, index, before, is_charged) end
  end
end

-- The checks of the call that is being read. Their tables are used again for the next call.
local checks, count, swap, can_run = {}, 0, nil, true
local position, input_length = 1, #input
while position <= input_length do
  local key, limit, left, action, role, hits
  key, limit, left, action, role, hits, position = unpack_bytes('<HHHBHd', input, position)
  if action == SWAP then
    local expected_length, new_length, start = unpack_bytes('<I4I4', input, position)
    local middle = start + expected_length
    position = middle + new_length
    local expected, new = string.sub(input, start, middle - 1), string.sub(input, middle, position - 1)
    can_run = not unusable[key] and expected == (swapped[key] and swapped[key].value or values[key] or '')
    swap = new ~= expected and { key = key, value = new, expires = hits }
  else
    local l = limits[limit]
    local c = counters[key]
    if not c and not unusable[key] then
      c = l.meter.open(values[key], l, key)
      if c then counters[key] = c else unusable[key], values[key] = MALFORMED, false end
    end
    count = count + 1
    local check = checks[count] or {
      counter = false, limit = false, action = 0, role = 0, hits = 0,
      start = 0, wanted = 0, projected = 0, over = false, over_at_start = false,
    }
    checks[count], check.counter, check.limit, check.action, check.role, check.hits = check, c, l, action, role, hits
    if action == UNDO or action == ADD then
      check.taken_at, position = unpack_bytes('<d', input, position)
    elseif action == RAISE then
      check.from_credit, check.credit_spent, position = unpack_bytes('<dd', input, position)
    end
    if not c then can_run = false end
  end
  if left == 0 then
    if can_run then
      apply_call(checks, count)
      if swap then swapped[swap.key] = swap end
    end
    count, swap, can_run = 0, nil, true
  end
end

-- When it is out of memory, Valkey refuses a script's first write and no other, unless that write frees memory.
-- On a slot that is moving, it refuses a key once that is deleted. So expiries and deletes come last.
local function write_all()
  local last = {}
  for index = 1, key_count do
    local c = counters[index]
    if swapped[index] then
      set_until(keys[index], swapped[index].value, swapped[index].expires)
    elseif c and not unusable[index] then
      if c.limit and c.limit.meter.save(c, c.limit, keys[index]) or not c.limit and c.refused_under then
        last[#last + 1] = index
      end
    end
  end
  for _, index in ipairs(last) do
    local c = counters[index]
    if c.limit then
      call('DEL', keys[index])
    elseif c.used > 0 then
      c.refused_under.meter.keep(c, c.refused_under, keys[index])
    end
  end
end

-- A full store can still say who is over a limit.
local is_written, problem = pcall(write_all)
problem = is_written and '' or type(problem) == 'table' and problem.err or tostring(problem)
if not is_written and not string.find(problem, 'OOM', 1, true) then error(problem, 0) end

local reasons = ''
for index, reason in pairs(unusable) do reasons = reasons .. pack('<HB', index, reason) end
values[key_count + 1], values[key_count + 2] = pack('<d', now), reasons
values[key_count + 3], values[key_count + 4] = table.concat(log_readings), problem
return values
