//! State that outlives the process. `docs/snapshots.md` has the format, `algorithm/saved.rs` the
//! arithmetic, and each store the code that saves and restores it.

pub mod format;

use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use self::format::{Envelope, Limits};
use crate::algorithm::saved::{RestoreTime, SavedState, get_time_left};
use crate::clock::{Clock, Timeline};
use crate::error::ConfigError;
use crate::outcome::to_nanos;
use crate::policy::{AnyPolicy, Policy};
use crate::store::{ReadTime, Restoration, Store};
use crate::sync::UnorderedU64;

/// A [`Limiter`](crate::Limiter)'s state, to write with serde and restore in a later process.
///
#[doc = include_str!("../../docs/snapshots.md")]
#[derive(Clone, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Snapshot(pub(crate) Envelope<SavedLimiter>);

impl std::fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Snapshot").field("policies", &self.0.0.policies).finish_non_exhaustive()
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct SavedLimiter {
    pub origin: SnapshotOrigin,
    pub policies: Vec<AnyPolicy>,
    pub limit: SavedLimit,
}

impl Limits for SavedLimiter {
    const FORMAT: &str = "atomic-limiter/limiter";

    fn sum_values(&self) -> u64 {
        self.limit.sum_values().wrapping_add(self.origin.sum_values())
    }

    fn is_valid(&self) -> bool {
        self.limit.is_valid_for(&self.policies)
    }
}

/// When a snapshot was taken, and of which limiter.
#[derive(Clone, Copy, Hash, Serialize, Deserialize)]
pub struct SnapshotOrigin {
    /// Since the Unix epoch.
    created_at: Duration,
    limiter_id: u64,
}

/// A number that is never 0, and that another process would not compute.
fn compute_id(value: impl std::hash::Hash) -> u64 {
    static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    HASHER.hash_one(value) >> 12 | 1
}

impl SnapshotOrigin {
    pub fn new(state_id: u64, timeline: &Timeline<impl Clock>, now: u64) -> Self {
        Self {
            created_at: Duration::from_nanos(timeline.get_unix_time(now)),
            limiter_id: compute_id(state_id),
        }
    }

    pub fn sum_values(&self) -> u64 {
        self.created_at.as_secs().wrapping_add(self.created_at.subsec_nanos().into())
    }

    pub fn read_restore_time(&self, timeline: &Timeline<impl Clock>) -> RestoreTime {
        let now = timeline.read_time();
        let unix_time = timeline.get_unix_time(now);
        RestoreTime { now, unix_time, age: unix_time.saturating_sub(to_nanos(self.created_at)) }
    }

    /// Records a restore, and returns whether the limiter took this snapshot or restored it last.
    pub fn record_restore(&self, state_id: u64, last_restored: &UnorderedU64) -> bool {
        let snapshot_id = compute_id(self);
        self.limiter_id == compute_id(state_id)
            || last_restored.swap(snapshot_id, Relaxed) == snapshot_id
    }
}

/// A limiter's or a key's pause, and a state for each member of its policy.
#[derive(Clone, Serialize, Deserialize)]
pub struct SavedLimit {
    pub paused_for: u64,
    pub states: Vec<SavedState>,
}

impl SavedLimit {
    /// Returns the members' policies too. The store must not be evicted meanwhile.
    pub fn save_store<P: Policy>(
        store: &Store<P>,
        now: u64,
        time: ReadTime,
    ) -> (Vec<AnyPolicy>, Self) {
        let paused_for = get_time_left(store.get_pause_end(), now);
        let members = store
            .iter_members()
            .map(|member| member.save_member(now, time).expect("the store is not evicted"));
        let (policies, states) =
            members.map(|member| (AnyPolicy(member.algorithm), member.state)).unzip();
        (policies, Self { paused_for, states })
    }

    /// Adds the states, but not the pause, to a store that is not evicted meanwhile.
    pub fn restore_store<P: Policy>(
        &self,
        policies: &[AnyPolicy],
        store: &Store<P>,
        restore_time: RestoreTime,
        is_repeated: bool,
        time: ReadTime,
    ) {
        for (index, (policy, state)) in policies.iter().zip(&self.states).enumerate() {
            let restoration =
                Restoration { algorithm: &policy.0, state, time: restore_time, is_repeated };
            store.restore_member(index, restoration, time).expect("the store is not evicted");
        }
    }

    pub fn get_remaining_pause(&self, time: RestoreTime) -> Option<u64> {
        self.paused_for.checked_sub(time.age).filter(|duration| *duration > 0)
    }

    pub fn sum_values(&self) -> u64 {
        self.states
            .iter()
            .map(SavedState::sum_values)
            .fold(self.paused_for.wrapping_add(1), u64::wrapping_add)
    }

    pub fn is_valid_for(&self, policies: &[AnyPolicy]) -> bool {
        policies.len() == self.states.len()
            && policies
                .iter()
                .zip(&self.states)
                .all(|(policy, state)| state.is_valid_for(&policy.0))
    }
}

pub fn check_member_count<P: Policy>(policies: &[AnyPolicy]) -> Result<(), ConfigError> {
    if policies.len() == P::COUNT {
        return Ok(());
    }
    let cause =
        format!("its count of policies is {}, and this limiter's is {}", policies.len(), P::COUNT);
    Err(ConfigError::new("snapshot", cause))
}
