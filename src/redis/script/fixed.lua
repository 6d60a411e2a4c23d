-- A fixed window, as algorithm/fixed_window.rs has it. `newest` starts a list of the windows that have not
-- ended, each with its `previous` one. All but the newest are closed.
local fixed = {}
local FIXED_STATE, FIXED_WINDOW = '<Bdddddd', '<ddd'

-- The policy's window that holds `time`. Beyond a calendar's boundaries, each is a period long.
local function create_window(policy, time)
  local boundaries, period = policy.boundaries, policy.period
  local origin = boundaries[1]
  for _, boundary in ipairs(boundaries) do
    if origin <= time and time < boundary then
      return { start = origin, finish = boundary, used = 0 }
    end
    origin = boundary <= time and boundary or origin
  end
  local start = time - math.fmod(time - origin, period)
  start = start > time and start - period or start
  return { start = start, finish = start + period, used = 0 }
end

-- The stored window that holds `time`, or else a new one, which is stored if `is_opened`.
local function find_window(state, time, is_opened)
  local later, found = nil, state.newest
  while found and found.start > time do
    later, found = found, found.previous
  end
  if found and time < found.finish then
    return found
  end
  -- A stored boundary may have been estimated, and so a window is found from its middle.
  local policy = state.policy
  local created = create_window(policy, max(time, found and found.finish + floor(policy.period / 2) or 0))
  created.start, created.previous = min(created.start, time), found
  if is_opened and later then
    later.previous = created
  elseif is_opened then
    state.newest = created
  end
  return created
end

-- The permits that are used stay used, in the window that then holds them.
function fixed.change_policy(state, policy, keeps_schedule)
  state.policy, state.needs_conversion = policy, keeps_schedule
  if not keeps_schedule and (state.period ~= policy.period or state.zone ~= policy.zone) then
    local newest = state.newest
    state.newest, state.period, state.zone, state.created_at, state.lowered_at = nil, policy.period, policy.zone, now, now
    if newest then
      find_window(state, max(newest.start, now), true).used = newest.used
    end
    state.is_dirty = true
  end
  return state
end

function fixed.has_period(state, policy)
  return state.period == policy.period
end

function fixed.copy_state(state, source)
  local copy = copy_string_state(state, source)
  local kept = source.newest
  copy.newest = nil
  while kept do
    local created = find_window(copy, kept.start, true)
    created.start, created.finish, created.used, kept = kept.start, kept.finish, kept.used, kept.previous
  end
  return copy
end

function fixed.load_state(key_index, _, policy)
  local value = stored[key_index]
  local version, period, zone, paused_until, created_at, expires_at, lowered_at, newest = nil, policy.period, policy.zone, 0, now, 0, 0
  if value and #value >= 49 and #value % 24 == 1 then
    version, period, zone, paused_until, created_at, expires_at, lowered_at = unpack_struct(FIXED_STATE, value)
    for offset = 50, #value, 24 do
      local start, finish, used = unpack_struct(FIXED_WINDOW, value, offset)
      newest = finish > now and { start = start, finish = finish, used = used, previous = newest } or newest
    end
  end
  return {
    key = KEYS[key_index], policy = policy, period = period, zone = zone, newest = newest, paused_until = paused_until,
    created_at = created_at, expires_at = expires_at, exists = version == 2, is_new = not value, is_foreign = value and version ~= 2,
    lowered_at = lowered_at, needs_conversion = period ~= policy.period or zone ~= policy.zone,
  }
end

-- A window's expiry does not show its grants, so this goes by whether any were returned since `seen_at`.
function fixed.restore_debt(state, permits, repaid_at, seen_at)
  local found = find_window(state, repaid_at - 1)
  local is_lost = permits > found.used and state.lowered_at < seen_at and (found.start <= seen_at or found.used == 0)
  if is_lost then
    find_window(state, repaid_at - 1, true).used = permits
  end
  return is_lost
end

function fixed.add_debt(state, permits, repaid_at)
  if repaid_at > now then
    -- The caller's estimate of the window's end may be a little late.
    local charged = find_window(state, max(repaid_at - min(floor(state.policy.period / 2), 60000000), now), true)
    charged.used = charged.used + permits
  end
end

function fixed.count_later_permits(state, _, due, used_after_grant)
  return max(find_window(state, due).used - used_after_grant, 0)
end

function fixed.get_wait(state, permits)
  local newest, count = state.newest, state.policy.count
  local wait = newest and (newest.used + permits <= count and newest.start or newest.finish) - now or 0
  -- The sum of a run can be more than the count.
  return wait > 0 and wait or 0, permits <= count
end

-- Returns when the current window ends, from which a client estimates waits.
function fixed.add_reservation(state, permits, wait)
  local charged = find_window(state, now + wait, true)
  charged.used = charged.used + permits
  return (wait == 0 and charged or find_window(state, now)).finish - now
end

-- An overrun stays in the window of its grant's due time, and is forgotten with it.
function fixed.add_charge(state, permits, due)
  local newest, time = state.newest, due > 0 and due or now
  local found = find_window(state, time)
  if found.finish > now and found.start <= max(newest and newest.start or 0, now) then
    found = find_window(state, time, true)
    found.used = found.used + permits
  end
end

function fixed.refund_charge(state, returned, _, due)
  local found = find_window(state, due)
  found.used, state.lowered_at = max(found.used - returned, 0), now
  -- A later window that nothing is left in opens the one before it again.
  while state.newest and state.newest.used == 0 and state.newest.start > now do
    state.newest = state.newest.previous
  end
end

function fixed.reset_state(state)
  state.newest, state.lowered_at = nil, now
end

function fixed.get_status(state)
  local newest, count = state.newest, state.policy.count
  if not newest then
    return count, 0
  end
  return newest.start > now and 0 or count - newest.used, (newest.used > 0 and newest.finish or newest.start) - now
end

function fixed.save_state(state)
  local kept, expires_at, paused_until, windows = state.newest, state.expires_at, state.paused_until, ''
  local needed_until = kept and (kept.used > 0 and kept.finish or kept.start) or now
  if needed_until > expires_at or paused_until > 0 then
    expires_at = max(expires_at, needed_until, now, paused_until, state.min_expiry or 0)
  end
  while kept do
    windows, kept = pack(FIXED_WINDOW, kept.start, kept.finish, kept.used) .. windows, kept.previous
  end
  write_string(state, pack(FIXED_STATE, 2, state.period, state.zone, paused_until, state.created_at, expires_at, state.lowered_at) .. windows, expires_at)
end
