
-- What the algorithms share. A meter is the twin of a `Meter` in src/algorithm/, which gives the
-- reasons. It works on a counter `c`, which holds the stored state and `c.used`, and on a limit `l`.

local EXACT = 2 ^ 52
local FIXED_WINDOW, SLIDING_WINDOW, SLIDING_LOG, TOKEN_BUCKET, REFERENCE_WINDOW, IN_FLIGHT = 1, 2, 3, 4, 5, 6
-- What else a check can do. The actions up to NEVER are takes.
local STOP_INCREMENT, WITH_THE_CALL, NEVER = 2, 4, 5
local REFUND, UNDO, CLEAR, REFUSE, SETTLE, RENEW = 6, 7, 8, 9, 10, 11

-- For each algorithm, a function that makes its meter. Even defining one takes time, so only those that the batch
-- uses are defined.
local meters, is_used = {}, {}
for index = 1, #limits do is_used[limits[index].algorithm] = true end

-- Stops the evaluation, which general.lua then starts again without this key.
local found_malformed
local function malformed(key, reason)
  unusable[key], found_malformed = reason or MALFORMED, true
  error('malformed')
end

-- Runs a command that reads a hash. A store that will not allow that fails only the calls that need it.
local function read_hash(blamed_key, ...)
  local reply = redis.pcall(...)
  if type(reply) ~= 'table' or not reply.err then return reply end
  malformed(blamed_key, reason_for(reply.err))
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
