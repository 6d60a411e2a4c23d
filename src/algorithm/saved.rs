//! A state apart from any timeline, as a snapshot holds it. Times are nanoseconds from the snapshot.

use alloc::vec::Vec;

use super::any::AnyAlgorithm;
use super::{Algorithm, Debt, Edit, OTHER_ALGORITHM, Origin};
use crate::clock::WallClock;
use crate::rate::YEAR;
use crate::state::AtomicState;

/// Some formats have no larger integer.
pub const MAX_VALUE: u64 = i64::MAX.cast_unsigned();

/// Longer downtime counts as this long, which leaves room for a debt before the horizon.
const MAX_AGE: u64 = 15 * YEAR;

/// A multiple of every window's tick.
const ALIGNMENT: u64 = 1_000_000_000_000_000;

/// Serde's names for these are the stored format, which `docs/snapshots.md` describes.
#[derive(Clone)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "snake_case", deny_unknown_fields))]
pub enum SavedState {
    Bucket {
        backlog: u64,
        permit_cost: u64,
    },
    /// Each batch is its expiry and its permits, oldest first.
    SlidingWindow {
        closed_for: u64,
        batches: Vec<(i64, u64)>,
    },
    /// `unix_time` is the window's middle, which a revised time zone leaves in it.
    FixedWindow {
        unix_time: u64,
        used: u64,
    },
    WarmUp {
        free_in: u64,
        warmth: u64,
    },
}

pub fn get_time_left(time: u64, now: u64) -> u64 {
    time.saturating_sub(now).min(MAX_VALUE)
}

impl SavedState {
    /// Whether `algorithm` can start from this state.
    pub fn is_valid_for(&self, algorithm: &AnyAlgorithm) -> bool {
        match (self, algorithm) {
            (Self::Bucket { permit_cost, .. }, AnyAlgorithm::Gcra(_)) => *permit_cost > 0,
            (Self::SlidingWindow { batches, .. }, AnyAlgorithm::SlidingLog(_)) => {
                let total: u128 = batches.iter().map(|(_, permits)| u128::from(*permits)).sum();
                total >> 60 == 0 && batches.is_sorted_by_key(|(expires_in, _)| expires_in)
            }
            (Self::FixedWindow { .. }, AnyAlgorithm::FixedWindow(_))
            | (Self::WarmUp { .. }, AnyAlgorithm::WarmUp(_)) => true,
            _ => false,
        }
    }

    /// The wrapping sum of its numbers.
    pub fn sum_values(&self) -> u64 {
        match self {
            Self::Bucket { backlog: first, permit_cost: second }
            | Self::FixedWindow { unix_time: first, used: second }
            | Self::WarmUp { free_in: first, warmth: second } => first.wrapping_add(*second),
            Self::SlidingWindow { closed_for, batches } => {
                batches.iter().fold(*closed_for, |sum, (expires_in, permits)| {
                    sum.wrapping_add_signed(*expires_in).wrapping_add(*permits)
                })
            }
        }
    }

    /// A sliding window, `age` later.
    fn remove_expired_batches(&self, algorithm: &AnyAlgorithm, age: u64) -> SavedMember {
        let Self::SlidingWindow { closed_for, batches } = self else {
            unreachable!("{OTHER_ALGORITHM}")
        };
        let aged = batches
            .iter()
            .map(|(expires_in, permits)| (expires_in.saturating_sub_unsigned(age), *permits));
        let batches: Vec<_> =
            aged.filter(|(expires_in, permits)| *expires_in > 0 && *permits > 0).collect();
        let closed_for = closed_for.saturating_sub(age);
        let has_recovered = batches.is_empty() && closed_for == 0;
        SavedMember {
            algorithm: *algorithm,
            state: Self::SlidingWindow { closed_for, batches },
            has_recovered,
        }
    }

    /// The use of both states, which have one algorithm and count from one time.
    pub fn merge_with(mut self, other: &Self) -> Self {
        match (&mut self, other) {
            (Self::Bucket { backlog, .. }, Self::Bucket { backlog: added, .. }) => {
                *backlog = backlog.saturating_add(*added);
            }
            (
                Self::SlidingWindow { closed_for, batches },
                Self::SlidingWindow { closed_for: other_time, batches: added },
            ) => {
                *closed_for = (*closed_for).max(*other_time);
                batches.extend(added);
                batches.sort();
            }
            (
                Self::FixedWindow { unix_time, used },
                Self::FixedWindow { unix_time: other_time, used: added },
            ) => {
                let sum =
                    if unix_time == other_time { used.saturating_add(*added) } else { *added };
                (*unix_time, *used) = (*unix_time, *used).max((*other_time, sum));
            }
            (Self::WarmUp { free_in: 0, warmth: 0 }, _) => return other.clone(),
            (
                Self::WarmUp { free_in, warmth },
                Self::WarmUp { free_in: added, warmth: other_warmth },
            ) => {
                (*free_in, *warmth) =
                    (free_in.saturating_add(*added), (*warmth).min(*other_warmth));
            }
            _ => unreachable!("merged states have one algorithm"),
        }
        self
    }
}

/// One member's state, with the algorithm that it had.
#[derive(Clone)]
pub struct SavedMember {
    pub algorithm: AnyAlgorithm,
    pub state: SavedState,
    /// Whether the state is as good as unused.
    pub has_recovered: bool,
}

/// A time on a limiter's timeline, and how it relates to a snapshot.
#[derive(Clone, Copy)]
pub struct RestoreTime {
    pub now: u64,
    pub unix_time: u64,
    /// The time since the snapshot.
    pub age: u64,
}

impl AnyAlgorithm {
    /// Saves a state that no other thread has.
    pub fn save_member(
        &self,
        (word, state): (u64, <Self as Algorithm>::State),
        now: u64,
    ) -> SavedMember {
        let saved =
            AtomicState::new(word).update_state(|observed| self.save_state(&state, observed, now));
        SavedMember {
            algorithm: *self,
            state: saved.expect("the word is not retired"),
            has_recovered: self.get_status(&state, word, now).reset_at <= now,
        }
    }

    /// What `saved` has become by `time`, after a change to `next` then.
    pub fn convert_saved_state(
        &self,
        saved: &SavedState,
        next: &Self,
        time: RestoreTime,
        is_key: bool,
    ) -> SavedMember {
        let age = time.age.min(MAX_AGE);
        if self == next && matches!(saved, SavedState::SlidingWindow { .. }) {
            return saved.remove_expired_batches(next, age);
        }
        // The limiter's own timeline may start after the snapshot. This one has the same ticks.
        let now = (YEAR + age).next_multiple_of(ALIGNMENT) + time.now % ALIGNMENT;
        let wall_clock =
            WallClock { offset: time.unix_time.wrapping_sub(now).cast_signed(), system: None };
        let [previous, next] = [self, next].map(|algorithm| algorithm.bind_clock(|| wall_clock));
        let (word, state) =
            previous.create_state(now - age, Origin::Saved { state: saved, is_key: true });
        let current = match previous == next {
            true => (word, state),
            // A key that has recovered is as good as unknown.
            false if is_key && previous.get_status(&state, word, now).reset_at <= now => {
                next.create_state(now, Origin::Key(Debt::default()))
            }
            false => previous.migrate_state(&state, word, now, &next, Edit::None),
        };
        let converted = next.save_member(current, now);
        match converted.state {
            SavedState::SlidingWindow { .. } => converted.state.remove_expired_batches(&next, 0),
            _ => converted,
        }
    }
}
