//! What a granted request carries until its response: fields to write, and charges to settle.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use ::http::{HeaderMap, StatusCode};

use super::compile::{CompiledRule, CompiledRules};
use super::decision::{MemberCharge, MemberGrants, RuleCharge};
use crate::algorithm::QuotaStatus;
use crate::http::response::fields::{FieldSink, Headers, ResponseFields};
use crate::limiter::limit::{Limit, settle_grant};
use crate::outcome::{Denied, Grant, Status};
use crate::wait::BoxFuture;

/// The tightest rule of a granted request. With
/// [`Builder::with_status_extension`](crate::http::Builder::with_status_extension), a handler finds it in
/// the request's extensions.
///
/// ```
/// use atomic_limiter::http::RuleStatus;
///
/// async fn show_quota(axum::Extension(limit): axum::Extension<RuleStatus>) -> String {
///     format!("{} requests left under {}", limit.status.remaining, limit.rule)
/// }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RuleStatus {
    /// The rule's name.
    pub rule: &'static str,
    /// What is left after this request.
    pub status: Status,
    /// How long the request waited under `max_wait`.
    pub delay: Duration,
}

/// A request's real cost. A handler puts it in the response's extensions, and each rule with
/// [`with_cost_settlement`](crate::http::Rule::with_cost_settlement) settles its charge at it.
///
/// ```
/// use atomic_limiter::http::ActualCost;
///
/// async fn complete_text() -> impl axum::response::IntoResponse {
///     (axum::Extension(ActualCost(512)), "the completion")
/// }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ActualCost(pub u64);

/// A granted request, which stays charged if this is dropped. [`RuleSet`](crate::http::RuleSet) has an
/// example.
#[derive(Default)]
pub struct Admission {
    fields: Option<ResponseFields>,
    pub(crate) details: Option<Box<AdmissionDetails>>,
}

/// What few requests need.
#[derive(Default)]
pub(crate) struct AdmissionDetails {
    status: Option<RuleStatus>,
    held_charges: Vec<HeldCharge>,
    /// The index in `held_charges` of the charge that the fields describe.
    described_index: Option<usize>,
    pub dry_run_refusals: Vec<(Arc<CompiledRule>, Denied)>,
}

struct HeldCharge {
    rule: Arc<CompiledRule>,
    charge: RuleCharge,
    member_index: usize,
    grant: Grant,
}

impl Admission {
    #[inline(always)]
    pub(crate) fn from_fields(fields: Option<ResponseFields>) -> Self {
        Self { fields, details: None }
    }

    /// The tightest rule, if one applied and
    /// [`Builder::with_status_extension`](crate::http::Builder::with_status_extension) is set.
    #[inline]
    pub fn get_status(&self) -> Option<RuleStatus> {
        self.details.as_ref()?.status
    }

    /// Settles the request's charges by its response, and adds the rate-limit fields to `headers`.
    /// [`RuleSet`](crate::http::RuleSet) has an example.
    pub async fn finish_response(
        mut self,
        status: StatusCode,
        actual_cost: Option<ActualCost>,
        headers: &mut HeaderMap,
    ) {
        let settlement = self.start_settlement(status, || actual_cost);
        self.write_fields(headers);
        if let Some(settlement) = settlement {
            settlement.await;
        }
    }

    #[inline(always)]
    pub(crate) fn write_fields(&self, headers: &mut impl FieldSink) {
        if let Some(fields) = &self.fields {
            fields.write_fields(headers);
        }
    }

    /// Returns a future if Redis has yet to confirm the settlement.
    #[inline(always)]
    pub(crate) fn start_settlement(
        &mut self,
        status: StatusCode,
        get_cost: impl FnOnce() -> Option<ActualCost>,
    ) -> Option<BoxFuture<'static, ()>> {
        let details = self.details.take()?;
        self.settle_charges(*details, status, get_cost())
    }

    fn settle_charges(
        &mut self,
        details: AdmissionDetails,
        status: StatusCode,
        cost: Option<ActualCost>,
    ) -> Option<BoxFuture<'static, ()>> {
        #[cfg_attr(not(feature = "redis"), expect(unused_mut))]
        let mut pending: Vec<BoxFuture<'static, ()>> = Vec::new();
        for (index, HeldCharge { rule, charge, member_index, grant }) in
            details.held_charges.iter().enumerate()
        {
            let is_refunded = rule
                .source
                .charge_statuses
                .as_ref()
                .is_some_and(|statuses| !statuses.contains(&status.as_u16()));
            let actual_permits = if is_refunded {
                0
            } else {
                cost.filter(|_| rule.source.settles_cost).map_or(charge.permits, |cost| cost.0)
            };
            let Some(member) = MemberCharge::iter_members(rule, charge)
                .nth(*member_index)
                .filter(|_| actual_permits != charge.permits)
            else {
                continue;
            };
            if let Some(fields) =
                self.fields.as_mut().filter(|_| details.described_index == Some(index))
            {
                fields.remaining =
                    fields.remaining.saturating_add(charge.permits).saturating_sub(actual_permits);
            }
            #[cfg(feature = "redis")]
            if let Some(key) = member.select_remote() {
                pending.push(Box::pin(key.settle_grant(grant, actual_permits)));
                continue;
            }
            // Without the plan, which a reload or another request may have replaced since.
            let handle = rule.state.select_local(member.member, true, &charge.key.local);
            settle_grant(&handle, grant, actual_permits);
        }
        (!pending.is_empty()).then(|| {
            Box::pin(async move {
                for settlement in pending {
                    settlement.await;
                }
            }) as BoxFuture<'static, ()>
        })
    }
}

impl fmt::Debug for Admission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Admission").field("status", &self.get_status()).finish_non_exhaustive()
    }
}

/// Collects the grants of a request with several rules or rates, or with charges to keep.
pub(crate) struct AdmissionBuilder<'a> {
    rules: &'a CompiledRules,
    delay: u64,
    details: AdmissionDetails,
    tightest: Option<(MemberCharge<'a>, QuotaStatus)>,
}

impl<'a> AdmissionBuilder<'a> {
    pub fn new(rules: &'a CompiledRules, delay: u64) -> Self {
        Self { rules, delay, details: AdmissionDetails::default(), tightest: None }
    }

    pub fn add_grants(&mut self, members: &[MemberCharge<'a>], grants: MemberGrants) {
        let needs_status = self.rules.headers != Headers::None || self.rules.exposes_status;
        for (member, (grant, status)) in members.iter().zip(grants) {
            let (rule, held_count) = (member.rule, self.details.held_charges.len());
            if member.index == 0 {
                rule.record_grant();
                rule.record_wait(self.delay);
            }
            let load_status =
                || (!rule.state.is_remote()).then(|| member.select_local().get_quota());
            if needs_status
                && !rule.source.dry_run
                && let Some(status) = status.or_else(load_status)
                && self.tightest.is_none_or(|(_, tightest)| status.is_tighter_than(&tightest))
            {
                self.tightest = Some((*member, status));
                self.details.described_index = rule.is_settled.then_some(held_count);
            }
            if rule.is_settled {
                self.details.held_charges.push(HeldCharge {
                    rule: Arc::clone(rule),
                    charge: member.charge.clone(),
                    member_index: member.index,
                    grant,
                });
            }
        }
    }

    pub fn add_dry_run(
        &mut self,
        members: &[MemberCharge<'a>],
        decision: Result<MemberGrants, (usize, Denied)>,
    ) {
        match decision {
            Ok(grants) => self.add_grants(members, grants),
            Err((index, denied)) => {
                self.details.dry_run_refusals.push((Arc::clone(members[index].rule), denied))
            }
        }
    }

    pub fn build_admission(mut self) -> Admission {
        let delay = Duration::from_nanos(self.delay);
        let exposed = self.tightest.filter(|_| self.rules.exposes_status);
        self.details.status = exposed.map(|(member, status)| RuleStatus {
            rule: member.rule.name,
            status: status.to_status(),
            delay,
        });
        let described = self.tightest.filter(|_| self.rules.headers != Headers::None);
        let AdmissionDetails { status, held_charges, dry_run_refusals, .. } = &self.details;
        let has_details =
            status.is_some() || !held_charges.is_empty() || !dry_run_refusals.is_empty();
        Admission {
            fields: described
                .map(|(member, status)| ResponseFields::new(&member.member.template, status)),
            details: has_details.then(|| Box::new(self.details)),
        }
    }
}
