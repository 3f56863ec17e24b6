-- Reads and writes one table, which is a hash. tables.rs runs it, and ARGV[1] names the operation.

local call, pack, unpack_bytes, sub = redis.call, struct.pack, struct.unpack, string.sub
local key = KEYS[1]
local operations = {}

-- The other arguments are fields. Returns each one's value, or ''.
function operations.get()
  local values = {}
  for index = 2, #ARGV do values[index - 1] = call('HGET', key, ARGV[index]) or '' end
  return values
end

-- ARGV[2] is a cursor. Returns the next one, and then fields, each followed by its value.
function operations.scan()
  local reply = call('HSCAN', key, ARGV[2], 'COUNT', '500')
  table.insert(reply[2], 1, reply[1])
  return reply[2]
end

-- ARGV[2] says how many fields with their expected values follow. Then come the fields to change, with their values.
function operations.write()
  local first_change = 3 + 2 * tonumber(ARGV[2])
  for index = 3, first_change - 1, 2 do
    if (call('HGET', key, ARGV[index]) or '') ~= ARGV[index + 1] then return 0 end
  end
  -- A full store refuses only a first write that takes memory, so deletes come last.
  for index = first_change, #ARGV, 2 do
    if ARGV[index + 1] ~= '' then call('HSET', key, ARGV[index], ARGV[index + 1]) end
  end
  for index = first_change, #ARGV, 2 do
    if ARGV[index + 1] == '' then call('HDEL', key, ARGV[index]) end
  end
  return 1
end

-- What follows adds a batch to a ledger's partition. src/store/billing.rs has the stored forms, and its twin.

local PERIOD = '<I7I7I7I7I5i7i7i7i7I5I5HB'
local PERIOD_BYTES, NO_NUMBER = 74, 2 ^ 40 - 1
local EXACT, AFTER_EARLIER, ONLY_TERMS = 0, 1, 3

-- Returns the period at `position` as text, and the position after it.
local function period_at(text, position)
  local after = position + PERIOD_BYTES + string.byte(text, position + PERIOD_BYTES - 1)
  return sub(text, position, after - 1), after
end

local function find(periods, new, placement)
  local start, ends = unpack_bytes('<I7I7', new)
  for index, old in ipairs(periods) do
    local old_start, old_end = unpack_bytes('<I7I7', old)
    local overlaps = placement > AFTER_EARLIER and old_start < ends and start < old_end
    if old_start == start or placement == AFTER_EARLIER and old_end == ends or overlaps then return index end
  end
end

local function open_period(periods, new, placement, first_at)
  local start, ends = unpack_bytes('<I7I7', new)
  local index = 1
  while periods[index] do
    local old_start, old_end, old_stamp = unpack_bytes('<I7I7I7', periods[index])
    if placement == EXACT and old_start <= start then
      periods[index] = pack('<I7I7', old_start, math.min(old_end, start)) .. sub(periods[index], 15)
      break
    elseif placement ~= EXACT and old_start <= first_at and old_stamp < ends then
      start = math.max(start, math.min(old_end, first_at))
      break
    end
    index = index + 1
  end
  table.insert(periods, index, pack(PERIOD, start, ends, 0, 0, 0, 0, 0, 0, 0, 0, NO_NUMBER, 0, 0))
  return index
end

local MAX_SUM = 4503599627370496

-- Returns the sum of two periods, the old one's stamp, whether the new one is later, and the credit that it spent.
local function add(old, new, placement, first_at)
  local start, ends, stamp, reset_at, size, used, credit, overage, counted, carried, first_count, announced =
    unpack_bytes(PERIOD, old)
  local _, new_end, new_stamp, new_reset, new_size, more_used, more_credit, more_overage, more_counted, new_carried,
    new_first_count, new_announced = unpack_bytes(PERIOD, new)
  local is_later = new_stamp >= stamp
  if is_later and placement ~= ONLY_TERMS then ends = new_end end
  if new_reset > reset_at then reset_at, counted = new_reset, 0 end
  if first_at >= reset_at then counted = math.min(counted + more_counted, MAX_SUM) end
  local plan = sub(is_later and new or old, PERIOD_BYTES + 1)
  local sum = pack(PERIOD, start, ends, math.max(stamp, new_stamp), reset_at, is_later and new_size or size,
    math.min(used + more_used, MAX_SUM), credit + more_credit, math.min(overage + more_overage, MAX_SUM), counted,
    math.max(carried, new_carried), math.min(first_count, new_first_count), math.max(announced, new_announced), #plan)
  return sum .. plan, stamp, is_later, more_credit
end

local function read_row(row)
  if not row then return 0, '', {} end
  local credit_spent, header_length, position = unpack_bytes('<i7H', row)
  local header, periods = sub(row, position, position + header_length - 1), {}
  position = position + header_length
  while position <= #row do periods[#periods + 1], position = period_at(row, position) end
  return credit_spent, header, periods
end

-- The arguments are the writer, the batch's number and time (7 bytes each), the most rows, and the entries.
-- Nothing is written until all is worked out, and then with one command, so a batch is added whole or not at all.
function operations.bill()
  local writer, number, time = ARGV[2], unpack_bytes('<I7I7', ARGV[3])
  local stored, entries = call('HMGET', key, writer, 't'), ARGV[5]
  local last_number = stored[1] and unpack_bytes('<I7', stored[1]) or 0
  local written_at = stored[2] and unpack_bytes('<I7', stored[2]) or 0
  local reply = { pack('<I7I7', last_number, written_at) }
  if number == 0 or number > last_number + 1 then return reply[1] end

  local is_new, room, rows = number > last_number, tonumber(ARGV[4]) - call('HLEN', key), {}
  local position = 1
  while position <= #entries do
    local id = sub(entries, position, position + 15)
    local keep, placement, first_at, header_length, header_at = unpack_bytes('<BBI7H', entries, position + 16)
    local new
    new, position = period_at(entries, header_at + header_length)
    local row = rows[id] or call('HGET', key, id)
    local credit_spent, header, periods = read_row(row)
    local index = find(periods, new, placement)
    if is_new and not index and placement ~= ONLY_TERMS and (row or room > 0) then
      index, room = open_period(periods, new, placement, first_at), row and room or room - 1
    end
    if not index then
      reply[#reply + 1] = '\0'
    elseif not is_new then
      reply[#reply + 1] = pack('<Bi7', 1, credit_spent) .. sub(periods[index], 15, 21) .. periods[index]
    else
      local sum, earlier_stamp, is_later, credit = add(periods[index], new, placement, first_at)
      if header == '' or index == 1 and is_later and placement ~= ONLY_TERMS then
        header = sub(entries, header_at, header_at + header_length - 1)
      end
      periods[index], credit_spent = sum, credit_spent + credit
      local kept = table.concat(periods, '', 1, math.min(#periods, keep + 1))
      rows[id] = pack('<i7H', credit_spent, #header) .. header .. kept
      reply[#reply + 1] = pack('<Bi7I7', 1, credit_spent, earlier_stamp) .. sum
    end
  end
  if is_new then
    local fields = { writer, ARGV[3], 't', pack('<I7', math.max(written_at, time)) }
    for id, row in pairs(rows) do
      local count = #fields
      fields[count + 1], fields[count + 2] = id, row
    end
    call('HSET', key, (table.unpack or unpack)(fields))
  end
  return table.concat(reply)
end

return operations[ARGV[1]]()
