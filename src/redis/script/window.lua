-- A sliding window: a list of batches of permits, oldest first. The last one also holds the totals.
local window = {}
local BATCH = '<Bddddddd'
local CHUNK_LENGTH = 128
-- In a longer list, the batches of one such part of the period are merged. So none has more than twice as many
-- in a period, unless release 0.2 wrote it.
local MAX_EXACT_LENGTH = 1024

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
  state.is_unlisted, state.is_modified, state.is_dirty = false, false, true
end

local function flush_changes(state)
  if state.is_unlisted or state.is_modified then
    flush_newest(state)
  end
end

local function joins_newest(state, due)
  local tick = state.policy.period / MAX_EXACT_LENGTH
  return floor(due / tick) == floor(state.due / tick) and call('LLEN', state.key) >= MAX_EXACT_LENGTH
end

local function append_batch(state, due, permits)
  if due > state.due and state.permits > 0 and not (state.used > MAX_EXACT_LENGTH and joins_newest(state, due)) then
    flush_changes(state)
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

-- Reads the oldest batches that are due by `max_due`, until they have `max_permits`. Returns their count, their
-- permits, the last due time that it read, and whether it has stopped early at `MAX_SCANNED_COUNT`.
local function scan_batches(state, max_due, max_permits)
  flush_changes(state)
  local count, sum, due, chunk_length = 0, 0, 0, 2
  while count < MAX_SCANNED_COUNT do
    local batches = call('LRANGE', state.key, count, count + chunk_length - 1)
    scanned_count = scanned_count + #batches
    for index = 1, #batches do
      local permits
      due, permits = unpack_struct('<xdd', batches[index])
      if due > max_due then
        return count, sum, due
      end
      count, sum = count + 1, sum + permits
      if sum >= max_permits then
        return count, sum, due
      end
    end
    if #batches < chunk_length then
      return count, sum, due
    end
    chunk_length = CHUNK_LENGTH
  end
  return count, sum, due, true
end

-- The index of the first batch that is due no earlier than `due`, or of the last, and the list's length.
local function find_batch(state, due)
  local length = call('LLEN', state.key)
  local index, bound = 0, length - 1
  while index < bound do
    local middle = floor((index + bound) / 2)
    if unpack_struct('<xd', call('LINDEX', state.key, middle)) < due then index = middle + 1 else bound = middle end
  end
  scanned_count = scanned_count + length / 256
  return index, length
end

-- What one scan leaves is removed by later calls. Meanwhile it causes no wait, since it is due.
local function remove_expired(state, expired_due)
  if state.due <= expired_due then
    state.is_dirty = state.is_dirty or state.used > state.permits
    return clear_batches(state)
  end
  local count, permits, oldest_due = scan_batches(state, expired_due, math.huge)
  call('LTRIM', state.key, count, '-1')
  state.used, state.oldest_due, state.is_dirty = state.used - permits, oldest_due, true
end

-- A call that `keeps_history` may have another period than the key's, so it removes no batch.
function window.change_policy(state, policy, keeps_history)
  state.policy, state.needs_conversion = policy, keeps_history
  if state.used > 0 then
    state.is_dirty = state.is_dirty or state.due + policy.period > state.expires_at
    if not keeps_history and state.oldest_due <= now - policy.period then
      remove_expired(state, now - policy.period)
    end
  end
  return state
end

-- A batch that is not read counts as one permit.
local function count_expired(state, expired_due)
  if state.due <= expired_due then
    return state.used
  end
  local count, permits, _, is_partial = scan_batches(state, expired_due, math.huge)
  return is_partial and permits + find_batch(state, expired_due + 1) - count or permits
end

-- The period is not stored, but the key expires that long after its newest batch, or later.
function window.has_period(state, policy, is_likely)
  local period = state.is_dirty and state.policy.period or state.expires_at - state.due
  return period >= policy.period and (is_likely or period < 2 * policy.period)
end

-- A list that is too long to copy is used where it is, until it has shrunk.
function window.copy_state(state, source)
  flush_changes(source)
  if call('LLEN', source.key) > MAX_SCANNED_COUNT then
    return source
  end
  local copy, batches = copy_state(source), call('LRANGE', source.key, '0', '-1')
  call('RPUSH', state.key, unpack(batches))
  scanned_count = scanned_count + #batches
  copy.key, copy.min_expiry, copy.expires_at, copy.is_dirty = state.key, source.expires_at, 0, true
  return copy
end

-- Format 1 is a sorted set of numbered runs of permits, with their expiry under the caller's period. Past the
-- first 200, a run stands for those since the last one that was read.
local function read_format_1(state, key)
  local runs = pcall_redis('ZRANGE', key, '0', '199')
  if runs.err or not runs[1] or #runs[1] ~= 25 or string.byte(runs[1]) ~= 1 then
    return false
  end
  local exact_count, rank = #runs, 200
  while exact_count == 200 and rank >= 0 do
    local run = call('ZRANGE', key, rank, rank)[1]
    runs[#runs + 1], rank = run or call('ZRANGE', key, '-1', '-1')[1], run and ceil(rank * 1.03) or -1
  end
  -- DEL would block on a large set, and an ACL need not have UNLINK.
  if type(pcall_redis('UNLINK', state.key)) == 'table' then
    call('DEL', state.key)
  end
  local previous_end = 0
  for index, run in ipairs(runs) do
    local first, past_last, expires_at = unpack_struct('<xddd', run)
    first = index > exact_count and previous_end or first
    if past_last > first then
      append_batch(state, expires_at - state.policy.period, past_last - first)
    end
    previous_end = max(previous_end, past_last)
  end
  scanned_count = scanned_count + 4 * #runs
  state.is_dirty, state.exists = true, true
  return true
end

function window.load_state(key_index, legacy_index, policy)
  local key = KEYS[key_index]
  local newest = pcall_redis('LINDEX', key, '-1')
  if newest and #newest == 57 then
    local version, due, permits, used, oldest_due, paused_until, created_at, expires_at = unpack_struct(BATCH, newest)
    if version == 2 then
      return {
        key = key, policy = policy, due = due, permits = permits, used = used, oldest_due = oldest_due, paused_until = paused_until,
        created_at = created_at, expires_at = expires_at, is_unlisted = false, exists = true, needs_conversion = true,
      }
    end
  end
  local state = {
    key = key, policy = policy, due = 0, permits = 0, used = 0, oldest_due = 0, paused_until = 0,
    created_at = now, expires_at = 0, is_unlisted = true, exists = false, needs_conversion = true,
  }
  if type(newest) == 'table' and not string.find(newest.err, 'WRONGTYPE') then
    error(newest)
  elseif newest then
    -- A foreign key is decided as unused, and never written.
    state.is_foreign = not read_format_1(state, key)
  elseif legacy_index > 0 then
    read_format_1(state, KEYS[legacy_index])
  end
  return state
end

-- Runs the commands that only some decisions need.
function window.check_commands(state)
  state.is_unlisted = true
  flush_newest(state)
  call('LLEN', state.key)
  call('LRANGE', state.key, '0', '0')
  call('LREM', state.key, '1', '')
  call('LTRIM', state.key, '-1', '-1')
  state.used, state.permits, state.expires_at = 0, 0, 0
end

function window.restore_debt(state, permits, repaid_at, seen_at)
  local is_lost = permits > state.used and (state.created_at > seen_at or max(state.expires_at, state.min_expiry or 0) < repaid_at)
  if is_lost then
    append_batch(state, repaid_at - state.policy.period, permits - state.used)
  end
  return is_lost
end

function window.add_debt(state, permits, repaid_at)
  if repaid_at > now then
    append_batch(state, repaid_at - state.policy.period, permits)
  end
end

-- Expired batches have been removed, so a window does not make up for lag.
function window.get_wait(state, permits)
  local excess, due = state.used + permits - state.policy.count, state.due
  if excess <= 0 then
    return 0, true
  elseif excess > state.used then
    -- The sum of a run can be more than the count.
    return 0, false
  elseif excess <= state.used - state.permits then
    local count, sum, last_due, is_partial = scan_batches(state, math.huge, excess)
    -- Each batch that is not read has a permit at least.
    local bound = is_partial and call('LINDEX', state.key, min(count + excess - sum, call('LLEN', state.key)) - 1)
    due = bound and unpack_struct('<xd', bound) or last_due
  end
  return max(due + state.policy.period - now, 0), true
end

function window.count_later_permits(state, _, due)
  local later_permits = 0
  if state.used > 0 then
    flush_changes(state)
    for _, batch in ipairs(call('LRANGE', state.key, -MAX_SCANNED_COUNT, '-1')) do
      local batch_due, permits = unpack_struct('<xdd', batch)
      later_permits, scanned_count = later_permits + (batch_due > due and permits or 0), scanned_count + 1
    end
  end
  return later_permits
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
    extend_pause(state, cycle_count > 1 and due or 0)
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
  flush_changes(state)
  local index, length = find_batch(state, due)
  -- LREM searches from the end, so a batch that is far from there keeps one permit.
  local kept_permits = length - index > 4 * MAX_SCANNED_COUNT and 1 or 0
  for _ = 1, CHUNK_LENGTH do
    if returned <= 0 or index >= length then
      break
    end
    local batch = call('LINDEX', state.key, index)
    local batch_due, permits = unpack_struct('<xdd', batch)
    local removed = min(returned, permits - kept_permits)
    returned, state.used = returned - removed - kept_permits, state.used - removed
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
  local policy, used = state.policy, state.used
  local expired_due = now - policy.period
  if used > 0 and state.oldest_due <= expired_due then
    used = used - count_expired(state, expired_due)
  end
  return policy.count - used, used > 0 and state.due - expired_due or 0
end

function window.save_state(state)
  local previous_expiry = state.expires_at
  state.expires_at = max(previous_expiry, state.used > 0 and state.due + state.policy.period or now, state.paused_until, state.min_expiry or 0)
  flush_newest(state)
  -- Within one millisecond, the key's expiry stands.
  if previous_expiry < state.expires_at - state.expires_at % 1000 then
    call('PEXPIRE', state.key, format_ttl(state.expires_at))
  end
end

