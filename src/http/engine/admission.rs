//! What a granted request carries until its response: fields to write, and charges to settle.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use ::http::{HeaderMap, StatusCode};

use super::charge::{Charge, ChargesDecision, OwnedCharge, Tightest, borrow_charges};
use super::rejection::RuleRefusal;
use super::reservation::reserve_locally;
use super::rule::CompiledRule;
use super::rules::CompiledRules;
use crate::http::response::cost::{
    ActualCost, ResponseReport, StreamedCost, convert_grpc_status, find_status,
};
use crate::http::response::fields::{FieldSink, Headers, ResponseFields};
use crate::http::state::concurrency::InFlightRequest;
use crate::outcome::Status;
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

/// A granted request. It is in flight until this is dropped, and stays charged unless its response has been reported.
/// [`RuleSet`](crate::http::RuleSet) shows its use.
#[derive(Default)]
pub struct Admission {
    fields: Option<ResponseFields>,
    pub(crate) details: Option<Box<AdmissionDetails>>,
}

/// What few requests need. Dropping it settles what has waited for the end of the body.
#[derive(Default)]
pub struct AdmissionDetails {
    status: Option<RuleStatus>,
    pub in_flight: Vec<InFlightRequest>,
    /// Until the request is admitted: the rules that only count it, and each dry run's charges.
    pub rules_without_rate: Vec<Arc<CompiledRule>>,
    pub dry_runs: Vec<Vec<OwnedCharge>>,
    pub dry_run_refusals: Vec<RuleRefusal>,
    held_charges: Vec<OwnedCharge>,
    /// The index in `held_charges` of the charge that the fields describe.
    described_index: Option<usize>,
    report: Option<ResponseReport>,
}

impl CompiledRules {
    /// Counts the request, and keeps what its response needs. `tightest` is `None` unless it is needed.
    #[inline(always)]
    pub fn admit_request<const MAY_NEED_DETAILS: bool>(
        &self,
        charges: &mut [Charge<'_>],
        tightest: Tightest,
        mut details: Option<Box<AdmissionDetails>>,
    ) -> Admission {
        let described = tightest.filter(|_| self.headers != Headers::None);
        let fields = described
            .map(|(index, status)| ResponseFields::new(&charges[index].member.template, status));
        let mut needs_details = self.exposes_status || details.is_some();
        for charge in &*charges {
            if charge.is_first {
                charge.rule.record_grant();
                charge.rule.record_wait(charge.grant.delay);
                needs_details |= charge.rule.is_settled;
            }
        }
        if MAY_NEED_DETAILS && needs_details {
            details.get_or_insert_default().keep_charges(charges, tightest, self.exposes_status);
        }
        Admission { fields, details }
    }
}

impl AdmissionDetails {
    fn keep_charges(
        &mut self,
        charges: &mut [Charge<'_>],
        tightest: Tightest,
        exposes_status: bool,
    ) {
        self.rules_without_rate.drain(..).for_each(|rule| rule.record_grant());
        self.status = tightest.filter(|_| exposes_status).map(|(index, status)| RuleStatus {
            rule: charges[index].rule.name,
            status: status.to_status(),
            delay: charges[index].grant.delay(),
        });
        for (index, charge) in
            charges.iter_mut().enumerate().filter(|(_, charge)| charge.rule.is_settled)
        {
            if tightest.is_some_and(|(tightest_index, _)| tightest_index == index) {
                self.described_index = Some(self.held_charges.len());
            }
            self.held_charges.push(charge.take_owned());
        }
    }

    /// In process.
    pub fn run_dry_runs(&mut self) {
        for charges in std::mem::take(&mut self.dry_runs) {
            let mut charges = borrow_charges(&charges);
            let max_wait = charges[0].rule.source.max_wait;
            let decision = reserve_locally(&mut charges, max_wait, false);
            self.record_dry_run(&mut charges, decision);
        }
    }

    pub fn record_dry_run(&mut self, charges: &mut [Charge<'_>], decision: ChargesDecision) {
        match decision {
            Ok(_) => {
                charges[0].rule.record_grant();
                self.held_charges.extend(
                    charges
                        .iter_mut()
                        .filter(|charge| charge.rule.is_settled)
                        .map(Charge::take_owned),
                );
            }
            Err(refusal) => self.dry_run_refusals.push(RuleRefusal::from_charges(charges, refusal)),
        }
    }

    pub fn read_trailers(&mut self, trailers: &HeaderMap) {
        if let Some((report, value)) = self.report.as_mut().zip(trailers.get("grpc-status")) {
            report.status.get_or_insert(convert_grpc_status(value.as_bytes()));
        }
    }

    /// Settles each charge whose cost is known, which at the body's end is all. Returns Redis's confirmations.
    fn settle_charges(
        &mut self,
        is_at_end: bool,
        mut fields: Option<&mut ResponseFields>,
    ) -> Vec<BoxFuture<'static, ()>> {
        let Some(ResponseReport { status, cost, streamed_cost }) = &self.report else {
            return Vec::new();
        };
        let (mut confirmations, mut indices) = (Vec::new(), 0..);
        self.held_charges.retain(|charge| {
            let (source, is_described) =
                (&charge.rule.source, indices.next() == self.described_index);
            let statuses = source.charge_statuses.as_ref();
            let is_refunded =
                statuses.zip(*status).is_some_and(|(statuses, status)| !statuses.contains(&status));
            let needs_body = statuses.is_some() && status.is_none()
                || source.settles_cost && streamed_cost.is_some();
            if needs_body && !is_refunded && !is_at_end {
                return true;
            }
            let cost =
                streamed_cost.as_ref().and_then(StreamedCost::get_cost).or(cost.map(|cost| cost.0));
            let actual_permits = if is_refunded {
                0
            } else {
                cost.filter(|_| source.settles_cost).unwrap_or(charge.permits)
            };
            if actual_permits != charge.permits {
                if let Some(fields) = fields.as_mut().filter(|_| is_described) {
                    fields.remaining = fields
                        .remaining
                        .saturating_add(charge.permits)
                        .saturating_sub(actual_permits);
                }
                // Without the plan, which a reload or another request may have replaced since.
                confirmations.extend(
                    charge
                        .to_charge()
                        .select_store(false)
                        .settle_grant(&charge.grant, actual_permits),
                );
            }
            false
        });
        confirmations
    }
}

impl Drop for AdmissionDetails {
    fn drop(&mut self) {
        self.settle_charges(true, None);
    }
}

impl Admission {
    /// The tightest rule, if one applied and
    /// [`Builder::with_status_extension`](crate::http::Builder::with_status_extension) is set.
    #[inline]
    pub fn get_status(&self) -> Option<RuleStatus> {
        self.details.as_ref()?.status
    }

    /// Settles the request's charges by its response, adds the rate-limit fields to `headers`, and ends the request.
    pub async fn finish_response(
        mut self,
        status: StatusCode,
        actual_cost: Option<ActualCost>,
        headers: &mut HeaderMap,
    ) {
        let status = find_status(status.as_u16(), |name| Some(headers.get(name)?.as_bytes()));
        self.report_response(
            ResponseReport { status, cost: actual_cost, streamed_cost: None },
            headers,
        )
        .await;
    }

    /// As [`finish_response`](Self::finish_response), for a response whose body is yet to be sent. It reads the cost
    /// from the response's extensions. Keep the admission until the body ends, and give it any trailers.
    pub async fn start_response<B>(&mut self, response: &mut ::http::Response<B>) {
        let report = ResponseReport::from_response(response);
        self.report_response(report, response.headers_mut()).await;
    }

    /// Takes a gRPC call's status from its trailers, and ends the request.
    pub fn finish_trailers(mut self, trailers: &HeaderMap) {
        self.details.iter_mut().for_each(|details| details.read_trailers(trailers));
    }

    /// Whether a dry run would have refused it, which has yet to be logged.
    #[cfg(feature = "actix")]
    pub(crate) fn has_refusals(&self) -> bool {
        self.details.as_ref().is_some_and(|details| !details.dry_run_refusals.is_empty())
    }

    async fn report_response(&mut self, report: ResponseReport, headers: &mut HeaderMap) {
        let settlement = self.start_settlement(|| report);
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

    /// Returns a future if Redis has yet to confirm the settlement. `details` remains only if it must
    /// outlast the body.
    #[inline(always)]
    pub(crate) fn start_settlement(
        &mut self,
        get_report: impl FnOnce() -> ResponseReport,
    ) -> Option<BoxFuture<'static, ()>> {
        self.details.as_ref()?;
        self.settle_at_head(get_report())
    }

    fn settle_at_head(&mut self, report: ResponseReport) -> Option<BoxFuture<'static, ()>> {
        let details = self.details.as_mut()?;
        details.report = Some(report);
        let confirmations = details.settle_charges(false, self.fields.as_mut());
        self.details
            .take_if(|details| details.held_charges.is_empty() && details.in_flight.is_empty());
        (!confirmations.is_empty()).then(|| {
            Box::pin(async move {
                for confirmation in confirmations {
                    confirmation.await;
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
