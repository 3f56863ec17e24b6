-- Stores the signing key that is its argument for a week. Without an argument, it returns the stored key, or ''.

local KEPT_SECONDS = '604800'

if ARGV[1] then
  redis.call('SET', KEYS[1], ARGV[1], 'EX', KEPT_SECONDS)
  return ''
end
return redis.call('MGET', KEYS[1])[1] or ''
