
-- How a fixed window is read and written.
--
-- Stored: the window's end (7 bytes) and the count (5), little-endian.

local EPOCH, FIRST_CALL = 0, 1

local function window_end(l, time)
  if l.alignment == EPOCH then return time - time % l.window + l.window end
  if l.alignment == FIRST_CALL then return time + l.window end
  -- A calendar: three period boundaries around the replica's time.
  if time < l.first then return l.first end
  if time < l.second then return l.second end
  return time < l.third and l.third or time + l.window
end

local function window_start(l, ends)
  if l.alignment <= FIRST_CALL then return ends - l.window end
  if now < l.first then return l.first - l.window end
  return now < l.second and l.first or l.second
end

-- The end and the count of the window that holds `now`. Only a new window has a count of zero.
local function open_window(stored, l)
  if stored then
    local ends, count = unpack_bytes('<I7I5', stored)
    -- The client's billing day has changed, and a period that was open then runs on.
    if l.changed > 0 and ends <= l.third and (ends > now or ends > l.changed and ends > window_start(l)) then
      ends = window_end(l, math.max(now, ends - 1))
    end
    if now < ends then return ends, count end
  end
  return window_end(l, now), 0
end

local function save_window(key, l, ends, count, is_new)
  local value = pack('<I7I5', ends, count)
  if is_new or l.run_on > 0 then return set_until(key, value, ends + l.run_on) end
  call('SET', key, value, 'KEEPTTL')
end
