-- The first part of both scripts. Then comes sums.lua, or each algorithm's file and batch.lua.
--
-- A meter is the twin of a `Meter` in src/algorithm/, where the reasons are. It works on a counter
-- `c`, which holds the stored state and `c.used`, and a limit `l` (see batch.lua).
-- Numbers are doubles, exact below 2^53.

local call, pack, unpack_bytes = redis.call, struct.pack, struct.unpack
local MAX_COUNT, EXACT = 2 ^ 40 - 1, 2 ^ 52

-- Microseconds since the epoch. One time serves the whole batch.
local now = unpack_bytes('<d', ARGV[1])
if now == 0 then
  local time = call('TIME')
  now = time[1] * 1e6 + time[2]
end

-- By algorithm number: a function that makes the meter, so that a batch pays only for those it uses.
local meters = {}

-- a * b / divisor, as quotient and remainder, for a and divisor below 2^52.
-- The remainder is always exact, and the quotient while it is below 2^53.
local function mul_div(a, b, divisor)
  local product = a * b
  if product < EXACT then
    local remainder = product % divisor
    return (product - remainder) / divisor, remainder
  end
  -- Long multiplication, one bit of b at a time, keeping both terms reduced.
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

local function less(count, hits)
  return count > hits and count - hits or 0
end

-- Milliseconds since the epoch, as PXAT takes them. Text, since Lua would round a number.
local function expiry(at)
  return string.format('%d', at / 1000 + 1)
end
