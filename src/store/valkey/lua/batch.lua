-- The first part of the counting script: its arguments, and what the algorithms share. Next come the meters of the
-- algorithms that the batch uses, and then count.lua. counting.rs joins them, and writes the arguments.
--
-- Arguments  every key of the batch, once; a header; the calls, which count.lua describes
-- Header     the time to use, or 0 for the store's (double); how many milliseconds to keep a key after it has
--            stopped mattering (double); 1 if SET takes PXAT (byte); the keys and the limits (2 bytes each)
-- Limit      its meter, its alignment and how its periods have changed (bytes); rate, capacity, ceiling, window,
--            credit, a pinned end, three boundaries of periods, the time of that change, and how long a period may
--            run on (doubles)
--
-- Everything is little-endian. Numbers are doubles, which are exact below 2^53. The code runs on Lua 5.1 and 5.4.

local call, pack, unpack_bytes = redis.call, struct.pack, struct.unpack
local MAX_COUNT, EXACT = 2 ^ 40 - 1, 2 ^ 52
-- What a check does. The actions up to NEVER are takes, and say when the hits are charged.
local ALWAYS, STOP_INCREMENT, IF_ALLOWED, WITH_THE_CALL, NEVER = 1, 2, 3, 4, 5
local REFUND, UNDO, CLEAR, RAISE, RETURN_CREDIT, ADD, SWAP, SPEND_CREDIT = 6, 7, 8, 9, 10, 11, 12, 13
-- What a check that is over means for its call. Any higher role is the number of a group of quotas.
local ENFORCED, ADVISORY = 0, 1

-- A script that spans the slots of a Cluster primary cannot declare its keys, so they are in ARGV.
local is_cross_slot = #KEYS == 0
local keys = is_cross_slot and ARGV or KEYS
local header, input = ARGV[#ARGV - 1], ARGV[#ARGV]

-- `now` is in microseconds since the epoch. One time serves the whole batch.
local now, expiry_margin, has_pxat, key_count, limit_count, limits_at = unpack_bytes('<ddBHH', header)
if now == 0 then
  local time = call('TIME')
  now = time[1] * 1e6 + time[2]
end

-- Why a key cannot be used, by its position. Such a key is left as it was. A call that names it does not run,
-- unless the damage was found only half way.
local MALFORMED, NOT_LOCAL, FOUND_DAMAGED = 1, 2, 3
local unusable = {}

-- Each key's value, or false if it holds no string. All of these are read before any is written.
local values
if is_cross_slot then
  -- The server refuses a key whose slot has moved or is moving. An MGET must never span slots.
  local try = redis.pcall
  values = {}
  for index = 1, key_count do
    local value = try('MGET', keys[index])[1]
    if value == nil then unusable[index] = NOT_LOCAL end
    values[index] = value or false
  end
else
  values = call('MGET', (table.unpack or unpack)(keys, 1, math.min(key_count, 1000)))
  -- `unpack` has room for a few thousand values only.
  for index = 1001, key_count do values[index] = call('MGET', keys[index])[1] end
end

-- A time as PEXPIREAT takes it. It is text, since Lua would round a number. Keys of one batch mostly
-- expire together, so the last one is kept.
local last_time, last_expiry
local function expiry(time)
  if time ~= last_time then
    last_time, last_expiry = time, string.format('%d', math.floor(time / 1000) + 1 + expiry_margin)
  end
  return last_expiry
end

local function set_until(key, value, time)
  if has_pxat == 1 then return call('SET', key, value, 'PXAT', expiry(time)) end
  call('SET', key, value)
  call('PEXPIREAT', key, expiry(time))
end

-- a * b / divisor, as quotient and remainder, for a and divisor below 2^52. The remainder is always
-- exact, and the quotient while it is below 2^53.
local function mul_div(a, b, divisor)
  -- Lua 5.4 would let a product of two integers wrap.
  local product = 1.0 * a * b
  if product < EXACT then
    local remainder = product % divisor
    return (product - remainder) / divisor, remainder
  end
  -- This is long multiplication, one bit of b at a time, with both terms kept reduced.
  local part = a % divisor
  local whole, quotient, remainder = (a - part) / divisor, 0, 0
  while b > 0 do
    if b % 2 == 1 then
      b, quotient, remainder = b - 1, quotient + whole, remainder + part
      if remainder >= divisor then quotient, remainder = quotient + 1, remainder - divisor end
    end
    b, whole, part = b / 2, whole * 2, part * 2
    if part >= divisor then whole, part = whole + 1, part - divisor end
  end
  return quotient, remainder
end

local function saturating_sub(count, hits)
  return count > hits and count - hits or 0
end

-- A meter is the twin of a `Meter` in src/algorithm/, which gives the reasons. It has only the steps that change
-- a counter `c` under a limit `l`. `open` makes the counter from a stored value, with what is used now in `c.used`,
-- and returns nothing for a malformed value. `save` returns true if the counter is unspent, and so is to be deleted.
local meters = {}
-- The readings of sliding logs, which are too long to be sent back.
local log_readings = {}
