
-- Applies a batch of calls in order, reading each key once and writing it once, after all else.
-- The twin of src/store/evaluate.rs. batch.rs writes the input and reads the reply.
--
-- KEYS     every counter of the batch, once
-- ARGV[1]  the time to use, or 0 for Valkey's (double)
--          each limit: algorithm (byte); rate, capacity, window and three times (doubles)
-- ARGV[2]  each check: key, limit and checks left in its call (2 bytes each); action (byte);
--          role (2 bytes); hits (double); for an undo, the take's time (double)
-- Reply    the time (double)
--          each check: over + 2 * over alone + 4 * charged (byte); before, after, reset (doubles)
-- Everything is little-endian.

local ALWAYS, UNLESS_SPARED, IF_ALLOWED, NEVER, REFUND, UNDO, CLEAR = 1, 2, 3, 4, 5, 6, 7
-- Any higher role is a quota descriptor's own number.
local ENFORCED, ADVISORY = 0, 1

local keys, header, input = KEYS, ARGV[1], ARGV[2]
local position = 9

local limits, made = {}, {}
while position <= #header do
  local algorithm, rate, capacity, window, first, second, third
  algorithm, rate, capacity, window, first, second, third, position = unpack_bytes('<Bdddddd', header, position)
  made[algorithm] = made[algorithm] or meters[algorithm]()
  limits[#limits + 1] = {
    meter = made[algorithm], rate = rate, capacity = capacity, window = window,
    first = first, second = second, third = third,
  }
end

-- MGET gives nothing for a log's list. `unpack` has room for a few thousand values only.
local stored = #keys > 0 and call('MGET', unpack(keys, 1, math.min(#keys, 1000))) or {}
for index = 1001, #keys do stored[index] = call('MGET', keys[index])[1] end

local counters, reply, replies = {}, { pack('<d', now) }, 1

-- Carries out a check whose verdict is known, and adds its reading to the reply.
local function apply(c, l, action, hits, taken_at, wanted, over, alone, refused, refused_alone)
  local meter, before, flags, short = l.meter, c.used, alone and 2 or 0, hits
  if action <= NEVER then
    if action == ALWAYS or action == IF_ALLOWED and not (refused or over)
      or action == UNLESS_SPARED and (alone or not refused_alone) then
      flags = flags + 4
      if hits > 0 then
        meter.take(c, l, hits)
        c.limit = l
      end
    else
      over = over and action ~= UNLESS_SPARED
      if wanted - before > hits then short = wanted - before end
    end
  elseif hits > 0 or action == CLEAR then
    local is_log = meter == made[3]
    if action == UNDO then
      meter.undo(c, l, hits, taken_at)
    elseif action == REFUND or is_log then
      meter.refund(c, l, action == REFUND and hits or before)
    end
    if (c.used == 0 or action == CLEAR) and not is_log then
      for field, value in pairs(meter.open(c.key, false, l)) do c[field] = value end
    end
    c.limit = l
  end
  replies = replies + 1
  reply[replies] =
    pack('<Bddd', over and flags + 1 or flags, before, c.used, meter.reset(c, l, over and l.capacity - short or 0))
end

-- The checks of a call that has several, a column each, and its counters' use if they go through.
local counter_of, limit_of, action_of, role_of, hits_of, taken_of, wanted_of, over_of, alone_of =
  {}, {}, {}, {}, {}, {}, {}, {}, {}
local projected, count = {}, 0

local function refuses(is_over)
  local descriptor, descriptor_over, earlier_over = nil, true, true
  for index = 1, count do
    local role, over = role_of[index], is_over[index]
    if role == ENFORCED then
      if over then return true end
    elseif role == descriptor then
      descriptor_over = descriptor_over or over
    elseif role ~= ADVISORY then
      descriptor, descriptor_over, earlier_over = role, over, earlier_over and descriptor_over
    end
  end
  return descriptor ~= nil and earlier_over and descriptor_over
end

position = 1
local input_length, any_over = #input, false
while position <= input_length do
  local key, limit, left, action, role, hits, taken_at
  key, limit, left, action, role, hits, position = unpack_bytes('<HHHBHd', input, position)
  if action == UNDO then taken_at, position = unpack_bytes('<d', input, position) end
  local l, c = limits[limit], counters[key]
  if not c then
    c = l.meter.open(keys[key], stored[key], l)
    counters[key] = c
  end

  if count == 0 and left == 0 then
    local wanted = c.used + hits
    local over = action <= NEVER and wanted > l.capacity
    apply(c, l, action, hits, taken_at, wanted, over, over, over, over)
  else
    local used = projected[c] or c.used
    local wanted = used + hits
    local over = action <= NEVER and wanted > l.capacity
    if action <= UNLESS_SPARED or action <= NEVER and not over then
      projected[c] = wanted
    elseif action == REFUND then
      projected[c] = math.max(used - hits, c.floor or 0)
    end
    count, any_over = count + 1, any_over or over
    counter_of[count], limit_of[count], action_of[count], role_of[count] = c, l, action, role
    hits_of[count], taken_of[count], wanted_of[count] = hits, taken_at or 0, wanted
    over_of[count], alone_of[count] = over, over and c.used + hits > l.capacity
    if left == 0 then
      local refused = any_over and refuses(over_of)
      local refused_alone = refused and refuses(alone_of)
      for i = 1, count do
        projected[counter_of[i]] = false
        apply(counter_of[i], limit_of[i], action_of[i], hits_of[i], taken_of[i], wanted_of[i], over_of[i],
          alone_of[i], refused, refused_alone)
      end
      count, any_over = 0, false
    end
  end
end

-- When out of memory Valkey refuses a script's first write and no other, unless that one frees
-- memory. Deleting last makes the batch all or nothing.
local emptied = {}
for index = 1, #keys do
  local c = counters[index]
  local l = c.limit
  if l then
    if c.used > 0 then l.meter.save(c, l) else emptied[#emptied + 1] = c.key end
  end
end
for index = 1, #emptied do call('DEL', emptied[index]) end

return table.concat(reply)
