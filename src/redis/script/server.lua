-- What a metered API has reported of its own limit. It is the last member of a call whose key follows one.
-- `level` is what may be granted at `level_at`. It rises by `rate` in each microsecond, up to `capacity`,
-- and stops applying at `ends_at`. `log` has the time and the permits of each recent grant.
local server = {}
local SERVER_STATE, LOG_ENTRY, LOG_ENTRY_BYTES = '<Bdddddddddd', '<dd', 16
local MAX_LOG_BYTES = 256 * LOG_ENTRY_BYTES
local FOLLOW_DURATION = 60000000
-- Resets that are closer are those of one window, since a server rounds to seconds.
local MAX_RESET_ERROR = 2000000
local MAX_OVERTAKING_TIME = 1000000
-- Other consumers get at most this part of the server's limit as a margin, or of a bucket up to twice it for one request.
local MAX_MARGIN = 0.05

function server.load_state(key_index, _, policy)
  local state = {
    key = KEYS[key_index], policy = policy, level = 0, level_at = now, rate = 0, capacity = 0, ends_at = 0, margin = 0,
    status_granted_at = 0, logged_from = now, log = '', paused_until = 0, created_at = 0, expires_at = 0,
  }
  local value = stored[key_index]
  if not value then
    state.is_new = true
  elseif #value >= 81 and (#value - 81) % LOG_ENTRY_BYTES == 0 and string.byte(value) == 2 then
    state.level, state.level_at, state.rate, state.capacity, state.ends_at, state.margin, state.status_granted_at,
      state.logged_from, state.created_at, state.expires_at = select(2, unpack_struct(SERVER_STATE, value))
    state.level, state.level_at = min(state.level + max(now - state.level_at, 0) * state.rate, state.capacity), now
    state.log, state.exists = string.sub(value, 82), true
  else
    state.is_foreign = true
  end
  return state
end

function server.change_policy(state, policy)
  state.policy = policy
  return state
end

-- A client that does not send this member is then told to.
function server.mark_follower(state, expires_at)
  state.paused_until, state.min_expiry = floor(state.paused_until) + 0.5, expires_at
  state.exists, state.is_dirty = true, true
end

-- `permits` are negative for a refund. Those of the last status's own request, or of an earlier one, are in its count.
local function record_permits(state, granted_at, permits)
  if granted_at > state.status_granted_at then
    state.level = state.level - permits
  end
  local log = state.log
  if #log >= MAX_LOG_BYTES then
    local first_time, first_permits, second_time, second_permits = unpack_struct('<dddd', log)
    log = pack(LOG_ENTRY, max(first_time, second_time), max(first_permits, 0) + max(second_permits, 0)) .. string.sub(log, 33)
  end
  state.log = log .. pack(LOG_ENTRY, granted_at, permits)
end

function server.get_wait(state, permits)
  local lack, time_left = permits - state.level, state.ends_at - now
  if time_left <= 0 or lack <= 0 then
    return 0, true
  elseif state.rate == 0 then
    return time_left, true
  end
  return min(ceil(max(min(permits, state.capacity) - state.level, 0) / state.rate), time_left), true
end

function server.add_reservation(state, permits, wait)
  -- One that falls due after the reset is not of this window.
  if now + wait < state.ends_at or now >= state.ends_at then
    record_permits(state, max(now, state.status_granted_at + 1), permits)
  end
  return 0
end

function server.add_charge(state, permits, due, granted_at)
  record_permits(state, due > 0 and granted_at or now, permits)
end

function server.refund_charge(state, returned, _, due, granted_at)
  if (granted_at >= state.logged_from or granted_at > state.status_granted_at) and due < max(state.ends_at, now + 1) then
    record_permits(state, granted_at, -returned)
  end
end

-- `unlogged_permits` estimates what was granted after a grant that precedes the log.
function server.apply_status(state, status, granted, granted_at, unlogged_permits)
  if granted_at < state.status_granted_at then
    return
  end
  local limit, ends_at, rate, margin = max(status.limit, status.remaining), now + status.reset_after, 0, state.margin
  local is_refilling = status.is_refilling and status.limit > 0 and status.reset_after > 0
  local is_same_batch = now < state.ends_at and granted_at == state.status_granted_at
  local is_same_window = now < state.ends_at and not is_refilling and math.abs(ends_at - state.ends_at) < MAX_RESET_ERROR
  -- The server may not have counted the others of this grant's batch, nor earlier ones that it has overtaken.
  local later_permits, batch_permits, earlier_permits, kept = 0, -granted, 0, {}
  for entry_offset = 1, #state.log, LOG_ENTRY_BYTES do
    local entry_time, permits = unpack_struct(LOG_ENTRY, state.log, entry_offset)
    if entry_time >= granted_at or is_same_window and entry_time > granted_at - MAX_OVERTAKING_TIME then
      later_permits = later_permits + (entry_time > granted_at and permits or 0)
      batch_permits = batch_permits + (entry_time == granted_at and permits or 0)
      earlier_permits = earlier_permits + (entry_time < granted_at and permits or 0)
      kept[#kept + 1] = pack(LOG_ENTRY, entry_time, permits)
    end
  end
  local highest = status.remaining - max(later_permits, granted_at < state.logged_from and unlogged_permits or 0)
  local level, predicted = highest - max(batch_permits, 0), state.level + floor(margin)
  if is_same_window then
    level = min(max(predicted, level - max(earlier_permits, 0)), highest)
    -- What is missing has gone to another consumer, who may take as much again before the next status.
    margin = min(max(predicted - level, margin * 0.9), limit * MAX_MARGIN)
  elseif is_same_batch then
    level = max(level, predicted)
  end
  if is_refilling then
    rate = limit > status.remaining and (limit - status.remaining) / status.reset_after or state.rate
    ends_at, margin = ends_at + (rate > 0 and FOLLOW_DURATION or 0), floor(max(limit * MAX_MARGIN, min(granted, 2 * limit * MAX_MARGIN)))
  end
  state.level = level - floor(margin)
  state.rate, state.capacity, state.ends_at, state.margin = rate, limit - floor(margin), ends_at, margin
  state.status_granted_at, state.log = granted_at, table.concat(kept)
  state.expires_at, state.exists, state.is_dirty = max(state.expires_at, ends_at + FOLLOW_DURATION), true, true
end

function server.reset_state(state)
  state.ends_at, state.margin, state.log, state.logged_from = 0, 0, '', now
end

function server.get_status(state)
  if now >= state.ends_at then
    return MAX_WAIT * 4096, 0
  end
  return max(floor(state.level), 0), state.rate > 0 and ceil((state.capacity - state.level) / state.rate) or state.ends_at - now
end

function server.save_state(state)
  local expires_at = max(state.expires_at, now + FOLLOW_DURATION)
  local value = pack(SERVER_STATE, 2, state.level, state.level_at, state.rate, state.capacity, state.ends_at, state.margin,
    state.status_granted_at, state.logged_from, state.created_at, expires_at)
  write_string(state, value .. state.log, expires_at)
end

