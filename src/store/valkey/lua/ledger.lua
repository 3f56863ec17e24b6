
-- Keeps a copy of a fixed window's count. It is the twin of `LedgerRow::note` in src/store/ledger.rs.
--
-- Input   the hash's key and the name's length (2 bytes each), the periods to keep (byte), how long to keep
--         a row (double), and the client's name
-- Stored  a hash for each ledger and hash tag, with two fields for each client
-- Row     its field is the end of the counter's key. It holds how many periods (byte); each, newest first:
--         its start and end (7 bytes each), what was used (5) and the size (4)
-- Count   its field is the row's, followed by the end of the newest period (7). It holds what was used and
--         the size, which replace those in the row, and then the client's name. Most calls write only this
-- Field ! the last time that a row found no room, or that a count was found lost (double)

-- What the input has of a ledger before the client's name.
local LEDGER_BYTES = 13

local function make_ledger()
  local MAX_FIELDS, ROW_FIELD, PERIOD, LOSS = 128, 13, 23, '!'
  local try, sub = redis.pcall, string.sub

  -- The clients of a batch mostly share the end of their period, so the last one is kept.
  local known_end, known_bytes
  local function count_field(row_field, ends)
    if ends ~= known_end then known_end, known_bytes = ends, pack('<I7', ends) end
    return row_field .. known_bytes
  end

  -- Rows that nobody can ask for any more are removed only when their room is needed.
  local function has_room(hash, retention)
    local fields = call('HLEN', hash)
    if fields < MAX_FIELDS then return true end
    local all = call('HGETALL', hash)
    for index = 1, #all, 2 do
      local field, row = all[index], all[index + 1]
      local ends = #field == ROW_FIELD and #row > PERIOD and unpack_bytes('<I7', row, 9)
      if ends and ends + retention < now then fields = fields - call('HDEL', hash, field, count_field(field, ends)) end
    end
    return fields < MAX_FIELDS
  end

  -- A row with its count in it, and the end of its newest period.
  local function read_row(hash, field)
    local row = call('HGET', hash, field)
    if not row or #row < 1 + PERIOD * math.max(string.byte(row) or 1, 1) then return nil, 0 end
    local ends = unpack_bytes('<I7', row, 9)
    local count = call('HGET', hash, count_field(field, ends))
    if count and #count >= 9 then
      row = sub(row, 1, 15) .. sub(count, 1, 9) .. sub(row, 2 + PERIOD)
    end
    return row, ends
  end

  -- Copies a counter that has gone from `used_before` to `used`. `position` is where the input describes its ledger.
  local function write_row(position, counter_key, l, ends, used_before, used)
    local key, length, keep, retention, name_at = unpack_bytes('<HHBd', input, position)
    local hash, field, start = keys[key], sub(counter_key, -ROW_FIELD), window_start(l, ends)
    local row, last_end = read_row(hash, field)
    local periods, earlier = 1, ''
    if row then
      local stored, last_start, _, last_used = unpack_bytes('<BI7I7I5', row)
      if last_end > now or used_before > 0 and last_end > start then
        if last_used > used_before then call('HSET', hash, LOSS, pack('<d', now)) end
        periods, start, earlier = stored, last_start, sub(row, 2 + PERIOD, 1 + PERIOD * stored)
      else
        periods, start = math.min(stored, keep) + 1, math.max(start, last_end)
        earlier = sub(row, 2, 1 + PERIOD * (periods - 1))
      end
    elseif used == 0 then
      return
    elseif not has_room(hash, retention) then
      return call('HSET', hash, LOSS, pack('<d', now))
    end
    local count, name = pack('<I5I4', used, l.capacity), sub(input, name_at, name_at + length - 1)
    call('HSET', hash, field, pack('<BI7I7', periods, start, ends) .. count .. earlier,
      count_field(field, ends), count .. name)
    if ends == last_end then return end
    -- The time depends on nothing of this client's, so it never cuts another's row short.
    call('PEXPIREAT', hash, expiry(now + 2 * l.window + retention))
    if row then call('HDEL', hash, count_field(field, last_end)) end
  end

  -- Copies a counter that was in use before, and says whether that was enough. If not, the row must be written.
  -- It reads nothing, so it cannot see that the counter was lost and begun again by a call without the ledger.
  local function write_count(position, counter_key, l, ends, used)
    local key, length = unpack_bytes('<HH', input, position)
    local hash, field = keys[key], count_field(sub(counter_key, -ROW_FIELD), ends)
    local name = sub(input, position + LEDGER_BYTES, position + LEDGER_BYTES + length - 1)
    local added = try('HSET', hash, field, pack('<I5I4', used, l.capacity) .. name)
    -- A new field shows that the row does not have this period yet.
    if added == 1 then try('HDEL', hash, field) end
    return added == 0
  end

  return write_count, write_row
end

-- The position after the ledger that the input describes at `position`.
local function after_ledger(position)
  return position + LEDGER_BYTES + unpack_bytes('<H', input, position + 2)
end
