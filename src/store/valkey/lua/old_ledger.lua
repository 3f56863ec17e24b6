-- Reads some of a ledger's hashes. old_ledger.rs runs it, and has the stored form.
--
-- Reply  how many keys were read (2 bytes); then each field: its key's number, and the lengths of its name
--        and its value (2 bytes each); its name; its value

-- The script stops after the key that brings it to this many fields, so that calls do not wait for it.
local MAX_FIELDS = 256

local reply, read = { '' }, 0
while read < #KEYS and #reply <= MAX_FIELDS do
  read = read + 1
  local all = redis.call('HGETALL', KEYS[read])
  for index = 1, #all, 2 do
    reply[#reply + 1] = struct.pack('<HHH', read - 1, #all[index], #all[index + 1]) .. all[index] .. all[index + 1]
  end
end
reply[1] = struct.pack('<H', read)
return table.concat(reply)
