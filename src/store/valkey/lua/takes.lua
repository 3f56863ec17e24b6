
-- The script for a batch of nothing but takes from fixed windows. It only finds what each call is charged.
-- Its reply is that of sums.lua, from which stored_windows.rs works out the readings.

local NEW = '\0\0\0\0\0\0\0\0\0\0\0\0'
-- A malformed counter is read as this full one, so that a call that fails on it takes as little as it can.
local FULL = '\255\255\255\255\255\255\15\255\255\255\255\255'

if next(unusable) then return '' end

-- These go by a counter's position. A counter that is charged nothing has no limit in `charged_under`.
local ends, used_before, used, charged_under, ledger_at = {}, {}, {}, {}, {}
local failures = ''

-- The checks of the call that is being read, whose hits are in `used` until its verdict is known.
local pending, pending_length, is_refused = {}, 0, false
local position, input_length = 1, #input
while position <= input_length do
  local key, limit, left, action, role, hits
  key, limit, left, action, role, hits, position = unpack_bytes(CHECK, input, position)
  local l, count = limits[limit], used[key]
  if not count then
    local stored = values[key]
    if stored and #stored ~= 12 then
      stored, unusable[keys[key]], failures = FULL, MALFORMED, failures .. pack('<HB', key, MALFORMED)
    end
    ends[key], count = open_window(stored, l)
    values[key], used_before[key] = stored or NEW, count
  end
  if action > HAS_LEDGER then
    action, ledger_at[key] = action - HAS_LEDGER, position
    position = after_ledger(position)
  end
  local is_over = count + hits > l.ceiling
  if is_over and role == ENFORCED then is_refused = true end
  if hits > 0 and (action == ALWAYS or not is_over) then
    if left > 0 or pending_length > 0 then
      count = count + hits
      pending[pending_length + 1], pending[pending_length + 2] = key, l
      pending[pending_length + 3], pending[pending_length + 4] = action, hits
      pending_length = pending_length + 4
    elseif action == ALWAYS or action == IF_ALLOWED and not is_refused then
      count, charged_under[key] = count + hits, l
    end
  end
  used[key] = count

  if left == 0 then
    for at = 1, pending_length, 4 do
      key, action = pending[at], pending[at + 2]
      if action == ALWAYS or action == IF_ALLOWED and not is_refused then
        charged_under[key] = pending[at + 1]
      else
        used[key] = used[key] - pending[at + 3]
      end
    end
    pending_length, is_refused = 0, false
  end
end

local write_count, write_row
if next(ledger_at) then write_count, write_row = make_ledger() end
for index = 1, counter_count do
  local key, l = keys[index], charged_under[index]
  if l and not unusable[key] then
    local before, count = used_before[index], used[index] < MAX_COUNT and used[index] or MAX_COUNT
    local ledger, window_ends = ledger_at[index], ends[index]
    save_window(key, l, window_ends, count, before == 0)
    if ledger and not (before > 0 and write_count(ledger, key, l, window_ends, count)) then
      -- The counter's write has shown that the store takes writes, so an error here is about this ledger alone.
      local is_saved, problem = pcall(write_row, ledger, key, l, window_ends, before, count)
      if not is_saved then failures = failures .. pack('<HB', index, reason_for(tostring(problem))) end
    end
  end
end

return pack('<d', now) .. table.concat(values, '', 1, counter_count) .. failures
