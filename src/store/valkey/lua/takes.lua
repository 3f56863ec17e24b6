
-- The script for a batch of nothing but takes from fixed windows. It only finds what each call is charged.
-- Its reply is that of sums.lua, from which stored_windows.rs works out the readings.

local NEW = '\0\0\0\0\0\0\0\0\0\0\0\0'
-- A malformed counter is read as this full one, so that a call that fails on it takes as little as it can.
local FULL = '\255\255\255\255\255\255\15\255\255\255\255\255'

if next(unusable) then return '' end

-- These go by a counter's position. A counter that is charged nothing has no limit in `charged_under`.
local ends, used_before, used, charged_under, ledger_at = {}, {}, {}, {}, {}
local failures = ''

-- Whether a take keeps its hits, if they fit or it always charges.
local function is_charged(action, is_refused)
  return action == ALWAYS or action == IF_ALLOWED and not is_refused
end

-- A call with several takes has their hits in `used` until its verdict is known. This then keeps or removes them.
local function finish_call(takes, is_refused)
  for _, take in ipairs(takes) do
    if is_charged(take.action, is_refused) then
      charged_under[take.key] = take.limit
    else
      used[take.key] = used[take.key] - take.hits
    end
  end
end

local pending_takes, is_refused = nil, false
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
    if left > 0 or pending_takes then
      count, pending_takes = count + hits, pending_takes or {}
      pending_takes[#pending_takes + 1] = { key = key, limit = l, action = action, hits = hits }
    elseif is_charged(action, is_refused) then
      -- This is the call's last check and its only take, so the verdict is known already.
      count, charged_under[key] = count + hits, l
    end
  end
  used[key] = count

  if left == 0 then
    if pending_takes then finish_call(pending_takes, is_refused) end
    pending_takes, is_refused = nil, false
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
      if not is_saved then
        -- The counter's calls fail, so it is put back as it was.
        if before > 0 then save_window(key, l, window_ends, before, false) else call('DEL', key) end
        failures = failures .. pack('<HB', index, reason_for(tostring(problem)))
      end
    end
  end
end

return pack('<d', now) .. table.concat(values, '', 1, counter_count) .. failures
