-- Reads and writes one domain's records. records.rs runs it. The script does not look into a record.
--
-- KEYS     the domain's state, its log, and then the buckets that the operation needs
-- ARGV[1]  names the operation, and the rest is described with each
--
-- State    a hash. `epoch` is the token of the first write, so it changes if the store is emptied.
--          `writes` counts the writes
-- Log      a list with the last writes: each one's token (8 bytes), and the IDs that it changed (16 bytes each)
-- Bucket   a hash from an ID to its record

local call = redis.call
local state, log = KEYS[1], KEYS[2]
local MAX_LOG, ID_BYTES = 10000, 16
-- A read stops after about this many records, so that calls do not wait for it.
local MAX_READ = 1000

local stored = call('HMGET', state, 'epoch', 'writes')
local epoch, writes = stored[1] or '', tonumber(stored[2] or 0)

-- The log's entry for a write, counted from 1, if the log still has it.
local function logged(write)
  return write > 0 and write <= writes and call('LINDEX', log, string.format('%d', write - writes - 1))
end

local function token_of(write)
  return string.sub(logged(write) or '', 1, 8)
end

local operations = {}

-- ARGV[2] to ARGV[4] are the epoch, the write and its token at which a replica is. Returns the epoch, and a write with
-- its token. Then come the IDs that changed up to that write, unless the log does not lead on from the replica's place.
function operations.changes()
  local write, ids, count = tonumber(ARGV[3]), {}, 0
  local leads_on = write == 0 and writes <= MAX_LOG or write > 0 and write <= writes and token_of(write) == ARGV[4]
  if epoch ~= ARGV[2] or not leads_on then return { epoch, writes, token_of(writes) } end
  local last_token = ARGV[4]
  while write < writes and count < MAX_READ do
    write = write + 1
    local entry = logged(write)
    if not entry then return { epoch, writes, token_of(writes) } end
    last_token, ids[#ids + 1] = string.sub(entry, 1, 8), string.sub(entry, 9)
    count = count + math.max(#ids[#ids] / ID_BYTES, 4)
  end
  return { epoch, write, last_token, table.concat(ids), writes - write }
end

-- The other arguments are IDs, each with its bucket in KEYS. Returns each record, or ''.
function operations.read()
  local reply = {}
  for index = 2, #ARGV do reply[index - 1] = call('HGET', KEYS[index + 1], ARGV[index]) or '' end
  return reply
end

-- Returns, for each bucket that it read, a text of IDs, each followed by its record's length (2 bytes) and its record.
function operations.scan()
  local reply, count = {}, 0
  for index = 3, #KEYS do
    local all = call('HGETALL', KEYS[index])
    for field = 1, #all, 2 do all[field] = all[field] .. struct.pack('<H', #all[field + 1]) end
    reply[index - 2], count = table.concat(all), count + #all / 2
    if count >= MAX_READ / 2 then break end
  end
  return reply
end

function operations.lengths()
  local reply = {}
  for index = 3, #KEYS do reply[index - 2] = call('HLEN', KEYS[index]) end
  return reply
end

-- ARGV[2] is a random token. Then come an ID, the record that it must have now, and its new record, for each bucket
-- in KEYS. No record is written as ''. Returns the epoch, the write's number and the token of the one before, or
-- nothing if a record has changed meanwhile.
function operations.write()
  for index = 3, #KEYS do
    if (call('HGET', KEYS[index], ARGV[3 * index - 6]) or '') ~= ARGV[3 * index - 5] then return {} end
  end
  local token = ARGV[2]
  -- When it is out of memory, the store refuses the first of these writes, and so all of them.
  if epoch == '' then
    call('HSET', state, 'epoch', token, 'has_no_l1', '1')
    call('DEL', log)
    epoch = token
  end
  local previous, entry = token_of(writes), { token }
  call('HSET', state, 'writes', string.format('%d', writes + 1))
  for index = 3, #KEYS do
    local id, record = ARGV[3 * index - 6], ARGV[3 * index - 4]
    if record == '' then call('HDEL', KEYS[index], id) else call('HSET', KEYS[index], id, record) end
    entry[index - 1] = id
  end
  if call('RPUSH', log, table.concat(entry)) > MAX_LOG then call('LTRIM', log, string.format('%d', -MAX_LOG), '-1') end
  return { epoch, writes + 1, previous }
end

-- A release that kept ledgers in the form l1 began an epoch for their domain, and had their gaps in its state.
-- Returns those, or nothing if no such release has been here.
function operations.old_gaps()
  local old = call('HMGET', state, 'has_no_l1', 'gaps')
  if epoch == '' or old[1] then return {} end
  return { old[2] or '' }
end

return operations[ARGV[1]]()
