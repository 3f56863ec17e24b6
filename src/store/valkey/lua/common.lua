-- The first part of the three counting scripts: sums.lua, takes.lua and general.lua. script.rs writes
-- the arguments.
--
-- Arguments  every counter's key, once; then the keys of their ledgers; a header; the script's own input
-- Header     the time to use, or 0 for the store's (double); how many milliseconds to keep a key after
--            it has stopped mattering (double); 1 if SET takes PXAT (byte); how many counters (2 bytes)
--
-- Everything is little-endian. Numbers are doubles, which are exact below 2^53. The code runs on
-- Lua 5.1 and 5.4.

local call, pack, unpack_bytes = redis.call, struct.pack, struct.unpack
local unpack_list = table.unpack or unpack
local MAX_COUNT = 2 ^ 40 - 1

-- A script that spans the slots of a Cluster primary cannot declare its keys, so they are in ARGV.
local is_cross_slot = #KEYS == 0
local keys = is_cross_slot and ARGV or KEYS
local header, input = ARGV[#ARGV - 1], ARGV[#ARGV]

-- `now` is in microseconds since the epoch. One time serves the whole batch.
local now, expiry_margin, has_pxat, counter_count = unpack_bytes('<ddBH', header)
if now == 0 then
  local time = call('TIME')
  now = time[1] * 1e6 + time[2]
end

-- Why a key cannot be used. Such a key is left as it was, and each call that names it fails.
local MALFORMED, NOT_LOCAL = 1, 2
local unusable = {}

-- Each counter's value, or false if it holds no string. All of these are read before any is written.
local values
if is_cross_slot then
  -- The server refuses a key whose slot has moved or is moving. An MGET must never span slots.
  local try = redis.pcall
  values = {}
  for index = 1, #ARGV - 2 do
    local reply = try('MGET', keys[index])
    local value = reply[1]
    if value == nil then unusable[keys[index]] = NOT_LOCAL end
    values[index] = value or false
  end
else
  values = call('MGET', unpack_list(keys, 1, math.min(counter_count, 1000)))
  -- `unpack` has room for a few thousand values only.
  for index = 1001, counter_count do values[index] = call('MGET', keys[index])[1] end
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
