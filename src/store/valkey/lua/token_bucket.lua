
-- Stored: the time of the last refill (7 bytes), tokens spent (5) and the next token's progress (7).
do
  local meter = {}
  meters[4] = meter

  local function fill(c, tokens, progress)
    if tokens >= c.used then c.used, c.progress = 0, 0 else c.used, c.progress = c.used - tokens, progress end
  end

  function meter.open(stored, l)
    local at, spent, progress = now, 0, 0
    if stored then
      if #stored ~= 19 then return end
      at, spent, progress = unpack_bytes('<I7I5I7', stored)
      if spent > 2 * l.capacity then spent = 2 * l.capacity end
      if spent == 0 then progress = 0 end
      if now > at then
        local window = l.window
        local tokens, fraction = mul_div(now - at, l.rate, window)
        at, progress = now, progress + fraction
        if progress >= window then tokens, progress = tokens + 1, progress - window end
        if tokens >= spent then spent, progress = 0, 0 else spent = spent - tokens end
      end
    end
    return { used = spent, at = at, progress = progress, limit = false }
  end

  function meter.take(c, l, hits)
    local spent, deepest_debt = c.used + hits, 2 * l.capacity
    if spent > deepest_debt then spent = deepest_debt end
    if spent > c.used then c.used = spent end
  end

  function meter.refund(c, _, hits)
    fill(c, hits, c.progress)
  end

  function meter.undo(c, l, hits, taken_at)
    local spilled, fraction = mul_div(saturating_sub(c.at, taken_at), l.rate, l.window)
    if spilled < hits then
      local borrowed = c.progress < fraction and 1 or 0
      fill(c, hits - spilled - borrowed, c.progress + borrowed * l.window - fraction)
    end
  end

  function meter.clear(c)
    c.used, c.at, c.progress = 0, now, 0
  end

  -- The time is rounded up to a second, so that the keys of a batch mostly share it.
  local function full_at(c, l)
    local wait = l.rate > 0 and (c.used * l.window - c.progress) / l.rate or l.window
    local full = c.at + (wait < EXACT and wait or EXACT)
    return full - full % 1e6 + 1e6
  end

  function meter.save(c, l, key)
    if c.used == 0 then return true end
    set_until(key, pack('<I7I5I7', c.at, c.used, c.progress), full_at(c, l))
  end

  -- The key's expiry may date from a higher rate. It must last for the wait that a refusal has named.
  function meter.keep(c, l, key)
    call('PEXPIREAT', key, expiry(full_at(c, l)))
  end
end
