-- One batch of calls. The files of this directory are one script, which script.rs puts together.
-- docs/redis.md describes the stored form, and encoding.rs the arguments and the reply.
-- Times are Unix microseconds, and every number is a double. Redis counts each Lua instruction, which
-- makes them slow, so a plain grant compares where other code would call `max` or `ceil`.
local call, pcall_redis, pack, unpack_struct = redis.call, redis.pcall, struct.pack, struct.unpack
local ceil, floor, max, min, format = math.ceil, math.floor, math.max, math.min, string.format
local KEYS = KEYS

local TOKEN, LEAKY, BURSTY, WINDOW, FIXED, SERVER = 1, 2, 3, 4, 5, 6
-- Debt is capped at 71 years, so that times stay exact.
local MAX_WAIT = 2 ^ 51

local sequence, record_ttl, record_index, string_count, encoded_offset = unpack_struct('<ddHH', ARGV[1])
-- `unpack` takes about 8,000 values.
local stored = string_count > 0 and call('MGET', unpack(KEYS, 1, min(string_count, 4000))) or {}
for index = 4001, string_count do
  stored[index] = call('MGET', KEYS[index])[1]
end

-- A batch that is sent again gets its first reply. One that a later batch has overtaken does nothing.
local record = stored[record_index]
if record then
  local last_sequence = unpack_struct('<d', record)
  if last_sequence >= sequence then
    return last_sequence == sequence and string.sub(record, 9) or ''
  end
end

local time = call('TIME')
local now = time[1] * 1000000 + time[2]

-- Most keys of a batch have one TTL.
local last_ttl, last_ttl_text
local function format_ttl(expires_at)
  local ttl = (expires_at - now) / 1000 + 3
  ttl = ttl - ttl % 1
  if ttl ~= last_ttl then
    last_ttl, last_ttl_text = ttl, format('%d', ttl)
  end
  return last_ttl_text
end

local function write_string(state, value, expires_at)
  if state.is_new then
    -- MGET does not tell a missing key from one of another type.
    state.is_foreign = not call('SET', state.key, value, 'PX', format_ttl(expires_at), 'NX')
  elseif expires_at == state.expires_at then
    call('SET', state.key, value, 'KEEPTTL')
  else
    call('SET', state.key, value, 'PX', format_ttl(expires_at))
  end
end

-- Half a microsecond in `paused_until` marks a key that follows a server's status.
local function extend_pause(state, pause_end)
  state.paused_until = max(state.paused_until, pause_end + state.paused_until % 1)
end

local function copy_state(state)
  local copy = {}
  for name, value in pairs(state) do
    copy[name] = value
  end
  return copy
end

-- The state of `source` under a key that is missing.
local function copy_string_state(state, source)
  local copy = copy_state(source)
  copy.key, copy.is_new, copy.is_dirty = state.key, true, true
  return copy
end

-- No scan of a window reads more batches, and a script takes no further call once it has read as many.
local MAX_SCANNED_COUNT, scanned_count = 2050, 0

local function create_once(create)
  local created
  return function()
    created = created or create()
    return created
  end
end
