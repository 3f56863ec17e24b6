
meters[FIXED_WINDOW] = (is_used[FIXED_WINDOW] or is_used[REFERENCE_WINDOW]) and function()
  local meter = {}

  function meter.open(key, stored, l)
    if stored and #stored ~= 12 then malformed(key) end
    local ends, count = open_window(stored, l)
    return { key = key, used = count, ends = ends, is_new = count == 0, limit = false }
  end

  function meter.take(c, _, hits)
    local used = c.used + hits
    c.used = used < MAX_COUNT and used or MAX_COUNT
  end

  function meter.refund(c, _, hits)
    c.used = saturating_sub(c.used, hits)
  end

  function meter.undo(c, l, hits, taken_at)
    local is_same_window = taken_at >= window_start(l, c.ends) and (l.alignment ~= EPOCH or taken_at < c.ends)
    if is_same_window then c.used = saturating_sub(c.used, hits) end
  end

  function meter.reset(c)
    return c.ends - now
  end

  function meter.save(c, l)
    save_window(c.key, l, c.ends, c.used, c.is_new)
  end

  return meter
end

-- The reference's fixed window: a decimal count under a key that names the window.
-- l.first is the time left in that window, by the replica's clock.
meters[REFERENCE_WINDOW] = is_used[REFERENCE_WINDOW] and function()
  local meter = meters[FIXED_WINDOW]()
  meter.undo = meter.refund

  function meter.open(key, stored)
    if stored and not string.find(stored, '^%-?%d+$') then malformed(key) end
    return { key = key, used = math.min(math.max(tonumber(stored or 0), 0), MAX_COUNT), limit = false }
  end

  function meter.reset(_, l)
    return l.first
  end

  function meter.save(c, l)
    -- A calendar month can outlast the 30 days of its unit.
    local seconds = math.ceil(math.max(l.window, l.first) / 1e6)
    call('SET', c.key, string.format('%d', c.used), 'EX', string.format('%d', seconds))
  end

  return meter
end
