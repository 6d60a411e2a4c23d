-- A bucket, as algorithm/gcra.rs and algorithm/ledger.rs have it. `backlog` is how far the theoretical
-- arrival time is ahead of now. A microsecond is `parts` long, and a permit `interval`.
local bucket = { copy_state = copy_string_state }
local MAX_REFUND_RECORDS = 64
local BUCKET_STATE, LEDGER = '<Bdddddddd', '<ddddddd'

local function read_ledger(state)
  if not state.ledger then
    return 0, 0, 0, 0, 0, 0, 0, ''
  end
  local horizon, deferred_due, deferred_from, changed_at, max_rate, change_slack, reserved, rest =
    unpack_struct(LEDGER, state.ledger)
  return horizon, deferred_due, deferred_from, changed_at, max_rate, change_slack, reserved, string.sub(state.ledger, rest)
end

-- Stored permits are converted, and debt keeps its due time.
function bucket.change_policy(state, policy, keeps_policy, is_read)
  local old = state.policy
  if old.parts == policy.parts and old.interval == policy.interval and old.tolerance == policy.tolerance then
    state.policy = policy
    return state
  elseif is_read then
    state = copy_state(state)
    state.is_copy = true
  elseif keeps_policy then
    return state
  end
  local unused = old.tolerance - max(state.backlog, 0)
  -- Without a backlog, a grant at this time can only follow the change, and so is refunded in full.
  local change_time = state.backlog <= 0 and now - 0.5 or now
  if state.backlog <= 0 then
    -- As if it had expired, which a key that was reset has not.
    state.backlog = 0
  elseif unused < 0 then
    state.backlog = policy.tolerance + ceil(-unused / old.parts) * policy.parts
  elseif policy.kind == TOKEN then
    local permits = floor(unused / old.interval)
    local fraction = (unused - permits * old.interval) / old.interval
    state.backlog = max(0, policy.tolerance - permits * policy.interval - floor(fraction * policy.interval))
  else
    state.backlog = policy.tolerance - floor(unused / max(old.tolerance, 1) * policy.tolerance)
  end
  local horizon, deferred_due, _, changed_at, max_rate, change_slack, _, records = read_ledger(state)
  local slack = unused < 0 and 0 or state.backlog / policy.interval
  max_rate = max(max_rate, old.parts / old.interval, policy.parts / policy.interval)
  slack = changed_at > 0 and min(slack, change_slack) or slack
  state.ledger = pack(LEDGER, max(horizon, deferred_due), 0, 0, change_time, max_rate, slack, 0) .. records
  state.policy, state.is_dirty = policy, true
  return state
end

-- The period is not stored, so this goes by the rate, or by the time that a burst takes to refill.
function bucket.has_period(state, policy)
  local old = state.policy
  return old.parts == policy.parts and old.interval == policy.interval
    or policy.tolerance > 0 and math.abs(old.tolerance / old.parts - policy.tolerance / policy.parts) < 1
end

-- Format 1 has no rate, so it is read under the caller's.
local function read_format_1(state, value)
  local full_at, part, parts, _, created_at = unpack_struct('<xddddd', value)
  state.backlog = (full_at - now) * state.policy.parts + ceil(part / parts * state.policy.parts)
  state.created_at, state.expires_at, state.exists = created_at, full_at, true
end

function bucket.load_state(key_index, legacy_index, policy)
  local value = stored[key_index]
  local version, written_at, backlog, parts, interval, tolerance, paused_until, created_at, expires_at
  if value and #value >= 65 then
    version, written_at, backlog, parts, interval, tolerance, paused_until, created_at, expires_at = unpack_struct(BUCKET_STATE, value)
  end
  if version == 2 then
    if parts ~= policy.parts or interval ~= policy.interval or tolerance ~= policy.tolerance then
      policy = { kind = policy.kind, parts = parts, interval = interval, tolerance = tolerance, algorithm = bucket }
    end
    -- A ninth field would double the table.
    local state = {
      key = KEYS[key_index], policy = policy, backlog = backlog - (now - written_at) * parts, paused_until = paused_until,
      created_at = created_at, expires_at = expires_at, exists = true, is_dirty = false,
    }
    if #value > 65 then
      state.ledger = string.sub(value, 66)
    end
    return state
  end
  local state = {
    key = KEYS[key_index], policy = policy, backlog = -MAX_WAIT, paused_until = 0, created_at = now, expires_at = 0,
    is_new = not value, exists = false, is_dirty = false,
  }
  local legacy = value or stored[legacy_index]
  if legacy and #legacy == 41 and string.byte(legacy) == 1 then
    read_format_1(state, legacy)
    -- Another rule may have shared the legacy key at a slower rate.
    state.backlog = not value and policy.kind == TOKEN and min(state.backlog, policy.tolerance) or state.backlog
  elseif value then
    state.is_foreign = true
  end
  return state
end

function bucket.restore_debt(state, permits, repaid_at)
  local policy, backlog = state.policy, state.backlog
  state.backlog = max(backlog, min((repaid_at - now) * policy.parts, permits * policy.interval))
  return state.backlog > backlog + policy.parts
end

-- The permits may be reservations that were not due before `repaid_at` less a burst.
function bucket.add_debt(state, permits, repaid_at)
  local policy = state.policy
  local debt = max(repaid_at - now, 0) * policy.parts
  state.backlog = min(max(state.backlog, 0) + min(debt, permits * policy.interval), MAX_WAIT * policy.parts)
  if debt > state.backlog + policy.interval or debt > policy.tolerance then
    local horizon, deferred_due, _, changed_at, max_rate, change_slack, _, records = read_ledger(state)
    state.ledger = pack(LEDGER, max(horizon, deferred_due, repaid_at), 0, 0, changed_at, max_rate, change_slack, 0) .. records
  end
  state.backlog = max(state.backlog, debt)
end

-- Microseconds from now until `permits` fit, and whether a bounded queue has room for them.
function bucket.get_wait(state, permits, lag)
  local policy, start = state.policy, state.backlog
  local parts, cost = policy.parts, permits * policy.interval
  local earliest = -lag * parts
  start = start > earliest and start or earliest
  local excess = (policy.kind == TOKEN and start + cost or start) - policy.tolerance
  if excess <= earliest then
    return -lag, true
  end
  local wait = ceil(excess / parts)
  return wait, wait <= 0 or start + cost <= policy.queue_capacity
end

-- Returns the tolerance that was unused at the due time. Prefetched permits may be spent until `hold`
-- from now, and are charged as of then.
function bucket.add_reservation(state, permits, wait, own_wait, lag, hold)
  local policy, start = state.policy, state.backlog
  local parts = policy.parts
  local earliest, latest = -lag * parts, MAX_WAIT * parts
  start = start > earliest and start or earliest
  if hold then
    local horizon, deferred_due, _, changed_at, max_rate, change_slack, _, records = read_ledger(state)
    state.ledger = pack(LEDGER, max(horizon, deferred_due, now + hold), 0, 0, changed_at, max_rate, change_slack, 0) .. records
    start = max(start, hold * parts)
  elseif wait > own_wait then
    local horizon, deferred_due, _, changed_at, max_rate, change_slack, _, records = read_ledger(state)
    state.ledger = pack(LEDGER, max(horizon, deferred_due), now + wait, start, changed_at, max_rate, change_slack, now) .. records
    start = max(start, wait * parts)
  end
  local backlog = start + permits * policy.interval
  state.backlog = backlog < latest and backlog or latest
  return wait * parts + policy.tolerance - start
end

-- It may be too high by the time that the bucket stood full, which counts as at most 64 such grants.
function bucket.count_later_permits(state, granted, due, unused)
  local policy = state.policy
  local grant_end = (due - now) * policy.parts + policy.tolerance - unused + granted * policy.interval
  local in_use = max(state.backlog, 0) / policy.interval
  return state.exists and min(floor(max(state.backlog - grant_end, 0) / policy.interval), ceil(in_use) + 64 * granted) or 0
end

function bucket.add_charge(state, permits)
  bucket.add_reservation(state, permits, 0, 0, 0)
end

function bucket.refund_charge(state, returned, granted, due, granted_at, unused)
  local policy, backlog = state.policy, state.backlog
  local parts, interval = policy.parts, policy.interval
  local horizon, deferred_due, deferred_from, changed_at, max_rate, change_slack, deferred_at, records = read_ledger(state)
  local lowered_permits = 0
  for offset = 1, #records, 24 do
    local refunded_at, other_granted_at, permits = unpack_struct('<ddd', records, offset)
    if refunded_at >= granted_at and other_granted_at <= granted_at then
      lowered_permits = lowered_permits + permits
    end
  end
  local due_position, restorable = (due - now) * parts, returned * interval
  local start = due_position + policy.tolerance - unused
  local min_start = max(min(start, due_position), due_position - (due ~= granted_at and parts or 0))
  local grant_end = max(start - lowered_permits * interval, min_start) + granted * interval
  local latest_due = max(backlog - policy.tolerance - (policy.kind == TOKEN and 0 or interval), (max(horizon, deferred_due) - now) * parts, 0)
  local is_newest, lowered = granted_at > changed_at and backlog - grant_end < interval, nil
  if granted_at <= changed_at then
    -- The receipt is in another policy's units. Assume that permits were earned at the fastest rate.
    local earned = max(now + latest_due / parts - due, 0) * max_rate
    local permits = max(min(granted, change_slack) - earned, 0)
    lowered = max(backlog - floor(min(returned, permits) * interval), 0)
    change_slack = change_slack - min(returned, permits)
  elseif is_newest and due == deferred_due and returned == granted and backlog <= due_position + restorable then
    -- No other charge lies after the due time, so this is the deferred one.
    lowered, deferred_due = max(deferred_from - (now - deferred_at) * parts, 0), 0
  elseif is_newest then
    lowered = max(backlog - restorable, 0)
  else
    lowered = backlog - max(min(restorable, grant_end - latest_due), 0)
  end
  if lowered >= backlog then
    return
  end
  if not is_newest then
    if #records >= 24 * MAX_REFUND_RECORDS then
      local _, first_granted_at, first_permits, refunded_at, second_granted_at, second_permits = unpack_struct('<dddddd', records)
      records = pack('<ddd', refunded_at, min(first_granted_at, second_granted_at), first_permits + second_permits) .. string.sub(records, 49)
    end
    records = records .. pack('<ddd', now, granted_at, ceil((backlog - lowered) / interval))
    horizon, deferred_due = max(horizon, now + ceil(latest_due / parts)), 0
  elseif returned < granted then
    -- The lowered backlog no longer shows when the rest falls due.
    horizon = max(horizon, due)
  end
  state.backlog = lowered
  state.ledger = pack(LEDGER, horizon, deferred_due, deferred_from, changed_at, max_rate, change_slack, deferred_at) .. records
end

function bucket.reset_state(state)
  state.backlog, state.ledger = 0, nil
end

-- The single requests that would pass, and the microseconds until the bucket is full. The client rounds both.
function bucket.get_status(state)
  local policy, backlog = state.policy, state.backlog
  backlog = backlog > 0 and backlog or 0
  local permits = (policy.tolerance - backlog) / policy.interval
  return permits >= 0 and policy.kind ~= TOKEN and permits + 1 or permits, backlog / policy.parts
end

function bucket.save_state(state)
  local policy, backlog, paused_until, expires_at = state.policy, state.backlog, state.paused_until, state.expires_at
  local parts = policy.parts
  local full_after = backlog / parts
  if full_after < 0 then
    backlog, full_after = max(backlog, -1000000 * parts), 0
  end
  -- The expiry never moves back, so that a key that is gone early is known to have been lost.
  local full_at = now + (full_after + -full_after % 1)
  expires_at = full_at > expires_at and full_at or expires_at
  if paused_until > 0 then
    expires_at = max(expires_at, paused_until, state.min_expiry or 0)
  end
  local value = pack(BUCKET_STATE, 2, now, backlog, parts, policy.interval, policy.tolerance, paused_until, state.created_at, expires_at)
  write_string(state, state.ledger and value .. state.ledger or value, expires_at)
end

