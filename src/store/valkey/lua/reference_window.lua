
-- The reference's fixed window. Stored: a decimal count, under a key that names the window.
-- l.first is the time left in that window, by the replica's clock.
do
  local meter = {}
  meters[5] = meter

  function meter.open(stored)
    if stored and not string.find(stored, '^%-?%d+$') then return end
    return { used = math.min(math.max(tonumber(stored or 0), 0), MAX_COUNT), limit = false }
  end

  function meter.take(c, _, hits)
    c.used = math.min(c.used + hits, MAX_COUNT)
  end

  function meter.refund(c, _, hits)
    c.used = saturating_sub(c.used, hits)
  end
  meter.undo = meter.refund

  function meter.clear(c)
    c.used = 0
  end

  function meter.save(c, l, key)
    if c.used == 0 then return true end
    -- A calendar month can outlast the 30 days of its unit.
    local seconds = math.ceil(math.max(l.window, l.first) / 1e6)
    call('SET', key, string.format('%d', c.used), 'EX', string.format('%d', seconds))
  end
end
