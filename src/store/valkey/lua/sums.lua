
-- The shortest script, for a batch of nothing but epoch-aligned fixed windows that always charge. No
-- verdict changes what is stored, so each counter gets the sum of its hits. sums.rs writes the input,
-- and stored_windows.rs reads the reply.
--
-- Input  each counter: its window and its hits (doubles)
-- Reply  the time (double); each counter: what was stored (see window.lua), or zeros for a new one; then
--        each counter that is unusable: its position (2 bytes) and why (byte). It is empty if nothing ran.

local NEW = '\0\0\0\0\0\0\0\0\0\0\0\0'

-- The sums do not show which hits belong to one call, so all calls are sent again if one must be.
if next(unusable) then return '' end

local failures = ''
for index = 1, counter_count do
  local key, value = keys[index], values[index]
  if value and #value ~= 12 then
    values[index], failures = NEW, failures .. pack('<HB', index, MALFORMED)
  else
    local window, hits = unpack_bytes('<dd', input, 16 * index - 15)
    local ends, count = 0, 0
    if value then ends, count = unpack_bytes('<I7I5', value) end
    if now < ends then
      count = count + hits
      call('SET', key, pack('<I7I5', ends, count < MAX_COUNT and count or MAX_COUNT), 'KEEPTTL')
    else
      values[index] = NEW
      ends = now - now % window + window
      set_until(key, pack('<I7I5', ends, hits), ends)
    end
  end
end

return pack('<d', now) .. table.concat(values) .. failures
