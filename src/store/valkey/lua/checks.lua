
-- What takes.lua and general.lua share. They get a batch's checks, which checks.rs writes.
--
-- Header  goes on with how many limits (2 bytes); each limit: algorithm and alignment (bytes); rate,
--         capacity, ceiling, window, three boundaries of periods, when the billing day changed, and how
--         long a period may run on (doubles)
-- Input   each check: its key, its limit, and the checks left in its call (2 bytes each); action (byte);
--         role (2 bytes); hits (double); for an undo, the take's time (double); then its reservation or
--         its ledger, if it has one. in_flight.lua and ledger.lua describe those

local CHECK = '<HHHBHd'
local ALWAYS, IF_ALLOWED = 1, 3
-- This is added to an action.
local HAS_LEDGER = 32
local ENFORCED = 0

local limits = {}
-- The limits follow the 19 bytes that common.lua reads. reservation_hash.lua reads on from where they end.
local limit_count, header_position = unpack_bytes('<H', header, 20)
for index = 1, limit_count do
  local algorithm, alignment, rate, capacity, ceiling, window, first, second, third, changed, run_on
  algorithm, alignment, rate, capacity, ceiling, window, first, second, third, changed, run_on, header_position =
    unpack_bytes('<BBddddddddd', header, header_position)
  limits[index] = {
    algorithm = algorithm, alignment = alignment, rate = rate, capacity = capacity, ceiling = ceiling,
    window = window, first = first, second = second, third = third, changed = changed, run_on = run_on,
  }
end

-- Why a key cannot be used, given the error of a command for a hash.
local function reason_for(message)
  local REFUSED = 3
  return string.find(message, 'WRONGTYPE', 1, true) and MALFORMED or REFUSED
end
