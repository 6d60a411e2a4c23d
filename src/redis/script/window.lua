-- A sliding window: a list of batches of permits, oldest first. The last one also holds the totals.
local window = {}
local BATCH = '<Bddddddd'
local CHUNK_LENGTH = 128

local function pack_batch(state, due, permits)
  return pack(BATCH, 2, due, permits, state.used, state.oldest_due, state.paused_until, state.created_at, state.expires_at)
end

-- Writes the newest batch, so that the list can be read.
local function flush_newest(state)
  if state.is_unlisted then
    call('RPUSH', state.key, pack_batch(state, state.due, state.permits))
  else
    call('LSET', state.key, '-1', pack_batch(state, state.due, state.permits))
  end
  state.is_unlisted, state.is_dirty = false, true
end

local function append_batch(state, due, permits)
  if due > state.due and state.permits > 0 then
    if state.is_unlisted or state.is_modified then
      flush_newest(state)
    end
    state.permits, state.is_unlisted = 0, true
  end
  -- Batches stay in order, so an earlier one joins the newest.
  state.due = state.permits > 0 and max(state.due, due) or due
  state.oldest_due = state.used == 0 and state.due or state.oldest_due
  state.permits, state.used, state.is_modified = state.permits + permits, state.used + permits, true
end

local function clear_batches(state)
  if state.used > state.permits then
    call('LTRIM', state.key, '-1', '-1')
  end
  state.used, state.permits, state.is_modified = 0, 0, true
end

local function remove_expired(state)
  local expired_due = now - state.policy.period
  if state.used == 0 or state.oldest_due > expired_due then
    return
  elseif state.due <= expired_due then
    state.is_dirty = state.is_dirty or state.used > state.permits
    return clear_batches(state)
  end
  if state.is_unlisted or state.is_modified then
    flush_newest(state)
  end
  local chunk_length = 2
  while state.oldest_due <= expired_due do
    local expired_count = 0
    for _, batch in ipairs(call('LRANGE', state.key, '0', chunk_length - 1)) do
      local due, permits = unpack_struct('<xdd', batch)
      state.oldest_due = due
      if due > expired_due then
        break
      end
      expired_count, state.used = expired_count + 1, state.used - permits
    end
    call('LTRIM', state.key, expired_count, '-1')
    chunk_length = CHUNK_LENGTH
  end
  state.is_modified, state.is_dirty = true, true
end

-- A call that `keeps_history` may have another period than the key's, so it removes no batch.
function window.change_policy(state, policy, keeps_history)
  state.is_dirty = state.is_dirty or state.used > 0 and state.due + policy.period > state.expires_at
  state.policy, state.is_untrimmed = policy, keeps_history
  if not keeps_history then
    remove_expired(state)
  end
end

local function count_expired(state)
  local expired_due, expired_permits = now - state.policy.period, 0
  if state.used == 0 or state.oldest_due > expired_due then
    return 0
  elseif state.due <= expired_due then
    return state.used
  end
  for first = 0, math.huge, CHUNK_LENGTH do
    local batches = call('LRANGE', state.key, first, first + CHUNK_LENGTH - 1)
    for _, batch in ipairs(batches) do
      local due, permits = unpack_struct('<xdd', batch)
      if due > expired_due then
        return expired_permits
      end
      expired_permits = expired_permits + permits
    end
    if #batches < CHUNK_LENGTH then
      return expired_permits
    end
  end
end

-- Format 1 is a sorted set of runs of permits, with their expiry under the caller's period.
local function read_format_1(key)
  local members = pcall_redis('ZRANGE', key, '0', '-1')
  return not members.err and members[1] and #members[1] == 25 and string.byte(members[1]) == 1 and members
end

function window.load_state(key_index, legacy_index, policy)
  local state = {
    key = KEYS[key_index], policy = policy, due = 0, permits = 0, used = 0, oldest_due = 0, paused_until = 0,
    created_at = now, expires_at = 0, is_unlisted = true, is_modified = false, is_dirty = false, exists = false,
    is_untrimmed = true,
  }
  local newest = pcall_redis('LINDEX', state.key, '-1')
  if type(newest) == 'string' and #newest == 57 and string.byte(newest) == 2 then
    state.due, state.permits, state.used, state.oldest_due, state.paused_until, state.created_at, state.expires_at =
      unpack_struct('<xddddddd', newest)
    state.is_unlisted, state.exists = false, true
  elseif newest or legacy_index > 0 then
    local members = read_format_1(KEYS[newest and key_index or legacy_index])
    if members then
      call('DEL', state.key)
      for _, member in ipairs(members) do
        local first, past_last, expires_at = unpack_struct('<xddd', member)
        append_batch(state, expires_at - policy.period, past_last - first)
      end
      state.is_dirty, state.exists = true, true
    elseif newest then
      -- Decided as unused, and never written.
      state.is_foreign = true
    end
  end
  return state
end

function window.restore_debt(state, permits, repaid_at)
  append_batch(state, repaid_at - state.policy.period, permits)
end

-- Expired batches have been removed, so a window does not make up for lag.
function window.get_wait(state, permits)
  local excess = state.used + permits - state.policy.count
  if excess <= 0 then
    return 0, true
  elseif excess > state.used - state.permits then
    return state.due + state.policy.period - now, true
  end
  if state.is_unlisted or state.is_modified then
    flush_newest(state)
  end
  for first = 0, math.huge, CHUNK_LENGTH do
    for _, batch in ipairs(call('LRANGE', state.key, first, first + min(excess, CHUNK_LENGTH) - 1)) do
      local due, batch_permits = unpack_struct('<xdd', batch)
      excess = excess - batch_permits
      if excess <= 0 then
        return due + state.policy.period - now, true
      end
    end
  end
end

-- Returns when the oldest permit expires, from which a client estimates waits.
function window.add_reservation(state, permits, wait)
  append_batch(state, now + wait, permits)
  return state.oldest_due + state.policy.period - now
end

-- What fits is charged now, and the rest as reservations. Of whole cycles, only the last is recorded.
function window.add_charge(state, permits)
  local count = state.policy.count
  local fitting = max(min(permits, count - state.used), 0)
  local cycle_count, rest = floor((permits - fitting) / count), (permits - fitting) % count
  if fitting > 0 then
    append_batch(state, now, fitting)
  end
  if cycle_count > 0 then
    local due = now + min(window.get_wait(state, count) + (cycle_count - 1) * state.policy.period, MAX_WAIT)
    append_batch(state, due, count)
    -- A larger count would otherwise forgive the earlier cycles.
    state.paused_until = max(state.paused_until, cycle_count > 1 and due or 0)
  end
  if rest > 0 then
    append_batch(state, now + window.get_wait(state, rest), rest)
  end
end

-- The grant's own permits are the first that fall due no earlier than it did.
function window.refund_charge(state, returned, _, due)
  if due + state.policy.period <= now or due > state.due or state.used == 0 then
    return
  end
  flush_newest(state)
  local length = call('LLEN', state.key)
  local index, bound = 0, length - 1
  while index < bound do
    local middle = floor((index + bound) / 2)
    if unpack_struct('<xd', call('LINDEX', state.key, middle)) < due then index = middle + 1 else bound = middle end
  end
  while returned > 0 and index < length do
    local batch = call('LINDEX', state.key, index)
    local batch_due, permits = unpack_struct('<xdd', batch)
    local removed = min(returned, permits)
    returned, state.used = returned - removed, state.used - removed
    if removed == permits and length > 1 then
      call('LREM', state.key, '-1', batch)
      length = length - 1
    else
      call('LSET', state.key, index, pack_batch(state, batch_due, permits - removed))
      index = index + 1
    end
  end
  state.due, state.permits = unpack_struct('<xdd', call('LINDEX', state.key, '-1'))
  state.oldest_due, state.is_modified = unpack_struct('<xd', call('LINDEX', state.key, '0')), true
end

function window.reset_state(state)
  if state.is_unlisted then
    flush_newest(state)
  end
  clear_batches(state)
end

function window.get_status(state)
  local used = state.is_untrimmed and state.used - count_expired(state) or state.used
  return max(state.policy.count - used, 0), used > 0 and state.due + state.policy.period - now or 0
end

function window.save_state(state)
  local previous_expiry = state.expires_at
  state.expires_at = max(previous_expiry, state.used > 0 and state.due + state.policy.period or now, state.paused_until)
  flush_newest(state)
  -- Within one millisecond, the key's expiry stands.
  if previous_expiry < state.expires_at - state.expires_at % 1000 then
    call('PEXPIRE', state.key, format_ttl(state.expires_at))
  end
end

