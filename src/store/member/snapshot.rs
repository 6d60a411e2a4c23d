//! Saves a member's state, and adds a saved state to it. Both hold the settlement lock, so the
//! policy and the generation stay as they are, and only decisions change the word.

#![cfg_attr(not(feature = "serde"), allow(unused_imports))]

use super::{Context, MemberStore, Settlements};
use crate::algorithm::any::AnyAlgorithm;
use crate::algorithm::saved::{RestoreTime, SavedMember, SavedState};
use crate::algorithm::{Algorithm, Ledger, Origin};
use crate::state::Retired;
use crate::store::{ReadTime, SinglePolicy};
use crate::sync::lock_mutex;

/// What to add to one member.
#[cfg(feature = "serde")]
#[derive(Clone, Copy)]
pub struct Restoration<'a> {
    pub algorithm: &'a AnyAlgorithm,
    pub state: &'a SavedState,
    pub time: RestoreTime,
    /// Whether a state that is in use has the saved charges already.
    pub is_repeated: bool,
}

impl<P: SinglePolicy> MemberStore<P> {
    pub(super) fn save_current(&self, now: u64, time: ReadTime) -> Result<SavedMember, Retired> {
        let _settlements = lock_mutex(&self.settlements);
        let saved = self.update_state(time, |current, observed| {
            // Only a bucket has untimed grants to add.
            let algorithm = current.policy.get_algorithm();
            current.get_block().inspect(|_| _ = current.read_time(observed, time));
            let reset_at = algorithm.get_status(&current.state, observed.get_value(), now).reset_at;
            let state = algorithm.save_state(&current.state, observed, now)?;
            Ok(SavedMember {
                algorithm: (*algorithm).into(),
                state,
                has_recovered: reset_at <= now,
            })
        });
        saved.map_err(|_| Retired)
    }

    #[cfg(feature = "serde")]
    pub(super) fn add_saved_state(
        &self,
        restoration: Restoration,
        context: Context,
    ) -> Result<(), Retired> {
        let Settlements { ledger, min_sequence, .. } = &mut *lock_mutex(&self.settlements);
        let (now, time) = (restoration.time.now, context.time);
        let next = self.read_policy(time, |policy| (*policy.get_algorithm()).into())?;
        let saved = restoration.algorithm.convert_saved_state(
            restoration.state,
            &next,
            restoration.time,
            !self.generations.is_cacheable,
        );
        let is_changed = self.update_state(time, |current, observed| {
            let algorithm = current.policy.get_algorithm();
            // Guava's limiter starts empty, which is not a charge to keep.
            let is_new = observed.get_value() == self.initial_word
                && self.initial_word != 0
                && self.generations.count_migrations() == 0;
            current.read_time(observed, time);
            let is_in_use =
                algorithm.get_status(&current.state, observed.get_value(), now).reset_at > now;
            observed.validate_read()?;
            if !is_new && (saved.has_recovered || restoration.is_repeated && is_in_use) {
                return Ok(false);
            }
            // One word is changed in place, since a successor would slow every later decision.
            if let Some(inline) = algorithm.as_inline() {
                observed.swap_state(match is_new {
                    true => inline
                        .create_word(now, Origin::Saved { state: &saved.state, is_key: false }),
                    false => inline.add_saved_state(observed.get_value(), now, &saved.state),
                })?;
            }
            Ok(true)
        });
        if is_changed.map_err(|_| Retired)? {
            if next.as_inline().is_none() {
                self.generations.migrate_with_saved_state(saved.state, now, time)?;
            }
            (*ledger, *min_sequence) = (Ledger::EMPTY, context.advance_sequence() + 1);
        }
        Ok(())
    }
}
