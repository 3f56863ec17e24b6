
-- Stored: the window's start (7 bytes), its count (5) and the previous window's (5).
-- c.floor is the part of c.used that comes from the previous window.
do
  local meter = {}
  meters[2] = meter

  local function weigh(previous, start, window)
    if previous == 0 then return 0 end
    local whole, fraction = mul_div(now > start and window - (now - start) or window, previous, window)
    return fraction > 0 and whole + 1 or whole
  end

  function meter.open(stored, l)
    local window = l.window
    local start, current, previous, has_expiry = now - now % window, 0, 0, false
    if stored then
      if #stored ~= 17 then return end
      local was, count, before = unpack_bytes('<I7I5I5', stored)
      if was >= start then
        start, current, previous, has_expiry = was, count, before, true
      elseif was + window == start then
        previous = count
      end
    end
    local floor = weigh(previous, start, window)
    return {
      used = current + floor, floor = floor, start = start, previous = previous, has_expiry = has_expiry, limit = false,
    }
  end

  function meter.take(c, _, hits)
    local used, most = c.used + hits, c.floor + MAX_COUNT
    c.used = used < most and used or most
  end

  function meter.refund(c, _, hits)
    c.used = c.floor + saturating_sub(c.used - c.floor, hits)
  end

  function meter.undo(c, l, hits, taken_at)
    local start = taken_at - taken_at % l.window
    if start == c.start then
      meter.refund(c, l, hits)
    elseif start + l.window == c.start then
      c.previous = saturating_sub(c.previous, hits)
      local floor = weigh(c.previous, c.start, l.window)
      c.used, c.floor = c.used - c.floor + floor, floor
    end
  end

  function meter.clear(c, l)
    c.used, c.floor, c.start, c.previous, c.has_expiry = 0, 0, now - now % l.window, 0, false
  end

  function meter.save(c, l, key)
    if c.used == 0 then return true end
    local value = pack('<I7I5I5', c.start, c.used - c.floor, c.previous)
    if c.has_expiry then call('SET', key, value, 'KEEPTTL') else set_until(key, value, c.start + 2 * l.window) end
  end
end
