-- A fixed window, as algorithm/fixed_window.rs has it. `windows` has those that have not ended, oldest
-- first, and all but the newest are closed.
local fixed = {}
local FIXED_STATE, FIXED_WINDOW = '<Bddddd', '<ddd'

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

-- The stored window that holds `time`, or else a new one, and its index.
local function find_window(state, time)
  local windows, index = state.windows, 1
  while windows[index] and windows[index].finish <= time do
    index = index + 1
  end
  if windows[index] and windows[index].start <= time then
    return windows[index], index
  end
  -- A stored boundary may have been estimated, and so a window is found from its middle.
  local previous, policy = windows[index - 1], state.policy
  local created = create_window(policy, max(time, previous and previous.finish + floor(policy.period / 2) or 0))
  created.start = min(created.start, time)
  return created, index
end

local function open_window(state, time)
  local found, index = find_window(state, time)
  if state.windows[index] ~= found then
    table.insert(state.windows, index, found)
  end
  return found
end

-- The permits that are used stay used, in the window that then holds them.
function fixed.change_policy(state, policy, keeps_schedule)
  state.policy, state.needs_conversion = policy, keeps_schedule
  if not keeps_schedule and (state.period ~= policy.period or state.zone ~= policy.zone) then
    local newest = state.windows[#state.windows]
    state.windows, state.period, state.zone, state.created_at = {}, policy.period, policy.zone, now
    if newest then
      open_window(state, max(newest.start, now)).used = newest.used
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
  copy.windows = {}
  for index, kept in ipairs(source.windows) do
    copy.windows[index] = copy_state(kept)
  end
  return copy
end

function fixed.load_state(key_index, _, policy)
  local value, windows = stored[key_index], {}
  local version, period, zone, paused_until, created_at, expires_at = nil, policy.period, policy.zone, 0, now, 0
  if value and #value >= 41 and (#value - 41) % 24 == 0 then
    version, period, zone, paused_until, created_at, expires_at = unpack_struct(FIXED_STATE, value)
    for offset = 42, #value, 24 do
      local start, finish, used = unpack_struct(FIXED_WINDOW, value, offset)
      windows[#windows + 1] = finish > now and { start = start, finish = finish, used = used } or nil
    end
  end
  return {
    key = KEYS[key_index], policy = policy, period = period, zone = zone, windows = windows, paused_until = paused_until,
    created_at = created_at, expires_at = expires_at, exists = version == 2, is_new = not value, is_foreign = value and version ~= 2,
    needs_conversion = period ~= policy.period or zone ~= policy.zone,
  }
end

function fixed.add_debt(state, permits, repaid_at)
  if repaid_at > now then
    -- The caller's estimate of the window's end may be a little late.
    local charged = open_window(state, max(repaid_at - min(floor(state.policy.period / 2), 60000000), now))
    charged.used = charged.used + permits
  end
end

function fixed.count_later_permits(state, _, due, used_after_grant)
  return max(find_window(state, due).used - used_after_grant, 0)
end

function fixed.get_wait(state, permits)
  local newest = state.windows[#state.windows]
  return newest and max((newest.used + permits <= state.policy.count and newest.start or newest.finish) - now, 0) or 0, permits <= state.policy.count
end

-- Returns when the current window ends, from which a client estimates waits.
function fixed.add_reservation(state, permits, wait)
  local charged = open_window(state, now + wait)
  charged.used = charged.used + permits
  return find_window(state, now).finish - now
end

-- An overrun stays in the window of its grant's due time, and is forgotten with it.
function fixed.add_charge(state, permits, due)
  local newest, time = state.windows[#state.windows], due > 0 and due or now
  local found = find_window(state, time)
  if found.finish > now and found.start <= max(newest and newest.start or 0, now) then
    found = open_window(state, time)
    found.used = found.used + permits
  end
end

function fixed.refund_charge(state, returned, _, due)
  local windows, found = state.windows, find_window(state, due)
  found.used = max(found.used - returned, 0)
  -- A later window that nothing is left in opens the one before it again.
  while #windows > 0 and windows[#windows].used == 0 and windows[#windows].start > now do
    windows[#windows] = nil
  end
end

function fixed.reset_state(state)
  state.windows = {}
end

function fixed.get_status(state)
  local newest, count = state.windows[#state.windows], state.policy.count
  if not newest then
    return count, 0
  end
  return newest.start > now and 0 or max(count - newest.used, 0), max((newest.used > 0 and newest.finish or newest.start) - now, 0)
end

function fixed.save_state(state)
  local _, reset_after = fixed.get_status(state)
  local expires_at = max(state.expires_at, now + reset_after, state.paused_until, state.min_expiry or 0)
  local parts = { pack(FIXED_STATE, 2, state.period, state.zone, state.paused_until, state.created_at, expires_at) }
  for index, kept in ipairs(state.windows) do
    parts[index + 1] = pack(FIXED_WINDOW, kept.start, kept.finish, kept.used)
  end
  write_string(state, table.concat(parts), expires_at)
end

