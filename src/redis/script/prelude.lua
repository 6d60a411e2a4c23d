-- One batch of calls. The five files of this directory are one script, in the order prelude, bucket,
-- window, fixed, batch. docs/redis.md describes the stored form, and encoding.rs the arguments and the reply.
-- Times are Unix microseconds, and every number is a double.
local call, pcall_redis, pack, unpack_struct = redis.call, redis.pcall, struct.pack, struct.unpack
local ceil, floor, max, min, format = math.ceil, math.floor, math.max, math.min, string.format

local TOKEN, LEAKY, BURSTY, WINDOW, FIXED = 1, 2, 3, 4, 5
-- Debt is capped at 71 years, so that times stay exact.
local MAX_WAIT = 2 ^ 51

-- A batch that is sent again gets its first reply. One that a later batch has overtaken does nothing.
local stored = call('MGET', unpack(KEYS))
local sequence, record = tonumber(ARGV[1]), stored[1]
if record then
  local last_sequence = unpack_struct('<d', record)
  if last_sequence >= sequence then
    return last_sequence == sequence and string.sub(record, 9) or ''
  end
end

local time = call('TIME')
local now = time[1] * 1000000 + time[2]

local function format_ttl(expires_at)
  return format('%d', (expires_at - now) / 1000 + 3)
end

local function write_string(state, value, expires_at)
  if state.is_new then
    -- MGET does not tell a missing key from one of another type.
    state.is_foreign = not call('SET', state.key, value, 'PX', format_ttl(expires_at), 'NX')
  else
    call('SET', state.key, value, 'PX', format_ttl(expires_at))
  end
end

