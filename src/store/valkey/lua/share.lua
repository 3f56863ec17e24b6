
-- A member's recent use of a pool.
-- Stored: the time up to which it has faded (7 bytes), and the use in parts of a hit (5).
-- l.first is the member's weight, l.second how far it may drain the pool, and l.third the pool's refill time.
do
  local PARTS, MEMORY = 256, 16
  local meter = {}
  meters[7] = meter

  local function set_use(c, parts)
    c.parts = math.min(parts, MAX_COUNT)
    c.used = math.ceil(c.parts / PARTS)
  end

  function meter.open(stored, l)
    local c = { used = 0, at = now, parts = 0, limit = false }
    if stored then
      if #stored ~= 12 then return end
      local at, parts = unpack_bytes('<I7I5', stored)
      if now <= at then
        c.at = at
        set_use(c, parts)
      elseif now - at < MEMORY * l.third then
        set_use(c, (mul_div(parts, l.third, l.third + now - at)))
      end
    end
    return c
  end

  function meter.share_ceiling(c, l, pool_spent)
    local room = saturating_sub(l.second, pool_spent)
    local pressure = mul_div(c.parts, pool_spent, math.max(l.capacity, 1))
    return (pressure > l.first * room * PARTS or l.first == 0) and saturating_sub(c.used, 1) or c.used + room
  end

  function meter.take(c, _, hits)
    set_use(c, c.parts + hits * PARTS)
  end

  function meter.refund(c, _, hits)
    set_use(c, saturating_sub(c.parts, hits * PARTS))
  end

  function meter.undo(c, l, hits, taken_at)
    local time_left = saturating_sub(l.third, saturating_sub(c.at, taken_at))
    set_use(c, saturating_sub(c.parts, (mul_div(math.min(hits * PARTS, MAX_COUNT), time_left, l.third))))
  end

  function meter.clear(c)
    c.used, c.at, c.parts = 0, now, 0
  end

  function meter.save(c, l, key)
    if c.parts == 0 then return true end
    set_until(key, pack('<I7I5', c.at, c.parts), c.at + MEMORY * l.third)
  end
end
