//! Saves and restores the state that a rule set keeps in process.

use std::collections::HashMap;
use std::fmt;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::rule_set::RuleSet;
use crate::error::ConfigError;
use crate::http::state::client_key::compute_text_key;
use crate::http::state::rates::{LocalStore, MAX_RATE_COUNT, RateId};
use crate::keyed::snapshot::SavedTable;
use crate::snapshot::format::{Envelope, Limits};
use crate::snapshot::{SavedLimiter, Snapshot};

/// The state of a [`RuleSet`]'s clients. It holds their addresses, and digests in place of header
/// values. [`Snapshot`](crate::Snapshot) describes its use.
#[derive(Clone, Serialize, Deserialize)]
#[serde(transparent)]
pub struct RuleSetSnapshot(Envelope<Vec<SavedRate>>);

impl fmt::Debug for RuleSetSnapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RuleSetSnapshot").finish_non_exhaustive()
    }
}

/// One rate of one rule.
#[derive(Clone, Serialize, Deserialize)]
struct SavedRate {
    /// A digest of the rule's identity, which can have the values of `match_headers`.
    rule: HexKey,
    /// Tells apart the rates of one plan that have the period.
    rank: usize,
    period: u64,
    /// Whether it is the rule's only rate, which keeps its state under another period.
    is_single: bool,
    store: SavedStore,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum SavedStore {
    Global(SavedLimiter),
    Keyed(SavedTable<HexKey>),
}

/// Written as text, since many formats have no 128-bit integer.
#[derive(Clone, Copy)]
struct HexKey(u128);

impl Serialize for HexKey {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{:x}", self.0))
    }
}

impl<'de> Deserialize<'de> for HexKey {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let key = u128::from_str_radix(&String::deserialize(deserializer)?, 16);
        key.map(Self).map_err(|error| {
            D::Error::custom(format_args!(
                "the snapshot is damaged: a key is not hexadecimal: {error}"
            ))
        })
    }
}

impl Limits for Vec<SavedRate> {
    const FORMAT: &str = "atomic-limiter/rule-set";

    fn sum_values(&self) -> u64 {
        let sum_store = |rate: &SavedRate| match &rate.store {
            SavedStore::Global(limiter) => limiter.sum_values(),
            SavedStore::Keyed(table) => table.sum_values(),
        };
        self.iter().map(sum_store).fold(self.len() as u64, u64::wrapping_add)
    }

    fn is_valid(&self) -> bool {
        self.iter().all(|rate| {
            rate.rank < MAX_RATE_COUNT
                && match &rate.store {
                    SavedStore::Global(limiter) => {
                        limiter.policies.len() == 1 && limiter.is_valid()
                    }
                    SavedStore::Keyed(table) => table.policies.len() == 1 && table.is_valid(),
                }
        })
    }
}

impl RuleSet {
    /// Copies the state of every rule that is not on Redis, while decisions go on.
    #[must_use]
    pub fn create_snapshot(&self) -> RuleSetSnapshot {
        let mut rates = Vec::new();
        for rule in &self.with_rules(std::sync::Arc::clone).rules {
            let digest = HexKey(compute_text_key(rule.identity.as_bytes()));
            for (index, (RateId { period, rank }, state)) in
                rule.rates.collect_states().into_iter().enumerate()
            {
                rates.extend(state.local.get().map(|store| SavedRate {
                    rule: digest,
                    rank,
                    period,
                    is_single: index == 0 && rule.rates.is_single,
                    store: match store {
                        LocalStore::Global(limiter) => {
                            SavedStore::Global(limiter.create_snapshot().0.0)
                        }
                        LocalStore::Keyed(table) => {
                            SavedStore::Keyed(table.save_table(|key| HexKey(*key)))
                        }
                    },
                }));
            }
        }
        RuleSetSnapshot(Envelope(rates))
    }

    /// Adds what each client of `snapshot` had used, less what it has regained since. Rules are
    /// matched as in a [reload](crate::http#reloading), and one that is gone or is on Redis is skipped.
    ///
    /// # Errors
    /// Never for this version of the format, whose faults are found when it is deserialized.
    pub fn restore_snapshot(&self, snapshot: RuleSetSnapshot) -> Result<(), ConfigError> {
        let compiled = self.with_rules(std::sync::Arc::clone);
        let local_rules = compiled.rules.iter().filter(|rule| !rule.state.is_remote());
        let rules: HashMap<_, _> =
            local_rules.map(|rule| (compute_text_key(rule.identity.as_bytes()), rule)).collect();
        for SavedRate { rule, rank, period, is_single, store } in snapshot.0.0 {
            if let Some(rule) = rules.get(&rule.0)
                && let Some(state) = rule.rates.find_successor(RateId { period, rank }, is_single)
            {
                let policy = match &store {
                    SavedStore::Global(saved) => saved.policies[0],
                    SavedStore::Keyed(saved) => saved.policies[0],
                };
                match (rule.state.open_store(&state, &policy), store) {
                    (LocalStore::Global(limiter), SavedStore::Global(saved)) => {
                        limiter.restore_snapshot(Snapshot(Envelope(saved)))?
                    }
                    (LocalStore::Keyed(table), SavedStore::Keyed(saved)) => {
                        table.restore_table(saved, |key| key.0)
                    }
                    // The rule has gained or lost its key.
                    _ => {}
                }
            }
        }
        Ok(())
    }
}
