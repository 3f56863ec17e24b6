-- The short way for a batch of nothing but epoch-aligned fixed windows that always charge: no verdict
-- changes what is stored, so each counter gets the sum of its hits. sums.rs works out the readings.
--
-- KEYS     every counter of the batch, once
-- ARGV[1]  the time to use, or 0 for Valkey's (double)
-- ARGV[2]  each key: its window and its hits (doubles)
-- Reply    the time (double); each key: what was stored (see fixed_window.lua), or zeros

local keys, input, stored = KEYS, ARGV[2], call('MGET', unpack(KEYS))
local last_end, last_expiry
for index = 1, #keys do
  local window, hits = unpack_bytes('<dd', input, 16 * index - 15)
  local value, ends, count = stored[index], 0, 0
  if value then ends, count = unpack_bytes('<I7I5', value) else stored[index] = '\0\0\0\0\0\0\0\0\0\0\0\0' end
  if now < ends then
    count = count + hits
    call('SET', keys[index], pack('<I7I5', ends, count < MAX_COUNT and count or MAX_COUNT), 'KEEPTTL')
  else
    ends = now - now % window + window
    if ends ~= last_end then last_end, last_expiry = ends, expiry(ends) end
    call('SET', keys[index], pack('<I7I5', ends, hits), 'PXAT', last_expiry)
  end
end

return pack('<d', now) .. table.concat(stored)
