//! What an operator can read and change of one rule's clients.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use super::block::start_block;
use super::charge::{Charge, RuleStore};
use super::rule::CompiledRule;
use super::rule_set::RuleSet;
use crate::algorithm::QuotaStatus;
use crate::http::request::key::KeyValue;
use crate::http::state::client_key::ClientKey;
use crate::http::state::rates::LocalStore;
use crate::limiter::limit::Limit;
use crate::outcome::{Status, to_nanos};
use crate::rate::Rate;
use crate::sync::lock_mutex;

type RateStatuses = Vec<(Rate, QuotaStatus)>;

async fn load_quota(store: RuleStore<'_>) -> QuotaStatus {
    #[cfg(feature = "redis")]
    if let RuleStore::Remote(key) = &store {
        return key.load_quota().await;
    }
    store.as_limit().get_quota()
}

/// The key's status under each rate of its plan. A selected plan is known only in process, and while it is in use.
async fn load_statuses(rule: &Arc<CompiledRule>, key: &ClientKey) -> RateStatuses {
    let mut statuses = Vec::new();
    if rule.source.policy_selector.is_some() && !rule.overrides.contains_key(&key.local) {
        rule.rates.visit_tables(|table| {
            let handle = table.select_key(&key.local);
            statuses.push((handle.get_policy().get_rate(), handle.get_quota()));
        });
        statuses.retain(|(_, status)| status.reset_at > status.now);
    }
    if statuses.is_empty() {
        for member in rule.overrides.get(&key.local).unwrap_or(&rule.plan).get_members() {
            let charge = Charge::new(rule, member, key.clone(), 0);
            statuses.push((
                charge.member.policy.get_rate(),
                load_quota(charge.select_store(true)).await,
            ));
        }
    }
    statuses.sort_by_key(|(rate, _)| rate.period);
    statuses
}

/// Each key that has not recovered, once for each such rate.
fn collect_limited_keys(rule: &CompiledRule) -> Vec<(ClientKey, Status)> {
    #[cfg(feature = "redis")]
    if rule.state.is_remote() {
        return crate::http::state::remote::collect_cached_keys(&rule.rates);
    }
    let mut keys = Vec::new();
    rule.rates.visit_stores(|store| match store {
        LocalStore::Global(limiter) => keys.push((0, limiter.get_status())),
        LocalStore::Keyed(table) => keys.extend(table.iter_limited_keys()),
    });
    keys.into_iter().map(|(key, status)| (ClientKey::from_local(key), status)).collect()
}

impl RuleSet {
    fn find_rule(&self, name: &str) -> Option<Arc<CompiledRule>> {
        self.with_rules(|rules| rules.rules.iter().find(|rule| rule.name == name.trim()).cloned())
    }

    /// The named rule, and each client that `key` may mean.
    fn find_clients(&self, rule: &str, key: &str) -> Option<(Arc<CompiledRule>, Vec<ClientKey>)> {
        let rule = self.find_rule(rule)?;
        let keys = match ClientKey::parse_label(key, rule.state.is_remote()) {
            // A digest from Redis does not show which override it has.
            Some(key) => {
                let is_same = |other: &&ClientKey| other.format_label() == key.format_label();
                vec![rule.remote_override_keys.iter().find(is_same).unwrap_or(&key).clone()]
            }
            None => self.with_rules(|rules| rule.parse_keys(key, &rules.resolver)),
        };
        (!keys.is_empty()).then_some((rule, keys))
    }

    async fn load_rate_statuses(&self, rule: &str, key: &str) -> Option<RateStatuses> {
        let ((rule, keys), mut first) = (self.find_clients(rule, key)?, None);
        for key in &keys {
            let statuses = load_statuses(&rule, key).await;
            if statuses.is_empty() {
                return None;
            } else if statuses.iter().any(|(_, status)| status.reset_at > status.now) {
                return Some(statuses);
            }
            first.get_or_insert(statuses);
        }
        first
    }

    /// One client's status under the rule with this name. `key` is an address, a field's value, the values of
    /// several with `|` between them, or an item of [`list_limited_keys`](Self::list_limited_keys). A global rule ignores it.
    ///
    /// `None` if there is no such rule, or `key` has no rate or cannot be one of the rule's keys.
    pub async fn get_key_status(&self, rule: &str, key: &str) -> Option<Status> {
        let statuses = self.load_rate_statuses(rule, key).await?.into_iter().rev();
        statuses
            .map(|(_, status)| status)
            .reduce(QuotaStatus::merge_with)
            .map(QuotaStatus::to_status)
    }

    /// As [`get_key_status`](Self::get_key_status), for each of the client's rates, from the shortest period up.
    pub async fn get_rate_statuses(&self, rule: &str, key: &str) -> Option<Vec<(Rate, Status)>> {
        let statuses = self.load_rate_statuses(rule, key).await?;
        Some(statuses.into_iter().map(|(rate, status)| (rate, status.to_status())).collect())
    }

    /// The clients that have not recovered under the rule with this name, from the least left up. On Redis they
    /// are those that this process has seen, as it last saw them. `None` if there is no such rule.
    ///
    /// A key is an address, or else `#` and a digest. Once it has been refused it is its text, unless that comes
    /// from a header, the query, a cookie or a closure, and so may be a secret.
    #[must_use]
    pub fn list_limited_keys(&self, rule: &str) -> Option<Vec<(String, Status)>> {
        let rule = self.find_rule(rule)?;
        let create_label =
            |name: &String| rule.state.create_key(KeyValue::Text(name.as_bytes())).format_label();
        let names = lock_mutex(&rule.state.key_names).clone().into_values();
        let mut names: HashMap<_, _> = names.map(|name| (create_label(&name), name)).collect();
        let mut statuses = HashMap::<_, Status>::new();
        for (key, status) in collect_limited_keys(&rule)
            .into_iter()
            .filter(|(_, status)| !status.reset_after.is_zero())
        {
            let merged = statuses.entry(key.format_label()).or_insert(status);
            let reset_after = merged.reset_after.max(status.reset_after);
            *merged = Status {
                reset_after,
                ..if status.remaining < merged.remaining { status } else { *merged }
            };
        }
        let mut keys: Vec<_> = statuses
            .into_iter()
            .map(|(label, status)| (names.remove(&label).unwrap_or(label), status))
            .collect();
        keys.sort_unstable_by(|first, second| {
            (first.1.remaining, &first.0).cmp(&(second.1.remaining, &second.0))
        });
        Some(keys)
    }

    /// Refuses one client for `duration` under the rule with this name, or until [`reset_key`](Self::reset_key).
    /// Returns whether the client has a rate there and, on Redis, whether the server confirmed it.
    pub async fn block_key(&self, rule: &str, key: &str, duration: Duration) -> bool {
        let Some((rule, keys)) = self.find_clients(rule, key) else { return false };
        let mut plans = keys.iter().flat_map(|key| rule.iter_possible_plans(key.local));
        let mut is_confirmed = plans.any(|plan| !plan.get_members().is_empty());
        let start = |key| start_block(&rule, key, to_nanos(duration), None);
        for confirmation in keys.iter().flat_map(start).collect::<Vec<_>>() {
            is_confirmed &= confirmation.await;
        }
        is_confirmed
    }

    /// Forgets what one client has used under the rule with this name, and ends its block. Returns whether
    /// the rule and the key are valid and, on Redis, whether the server confirmed it.
    pub async fn reset_key(&self, rule: &str, key: &str) -> bool {
        let Some((rule, keys)) = self.find_clients(rule, key) else { return false };
        #[cfg_attr(not(feature = "redis"), expect(unused_mut))]
        let mut is_confirmed = true;
        for key in &keys {
            rule.state.reset_key(&rule.rates, key.local);
            #[cfg(feature = "redis")]
            if let Some(remote) = &rule.state.redis {
                let keys = remote.collect_keys(&rule.rates, key);
                for reset in keys.iter().map(|key| key.reset_key()).collect::<Vec<_>>() {
                    is_confirmed &= reset.await;
                }
            }
        }
        is_confirmed
    }
}
