use std::pin::Pin;
use std::task::{Context, Poll, ready};

use ::http::{Request, Response};
use bytes::Bytes;
use pin_project_lite::pin_project;
use tower_service::Service;

use super::ResponseBody;
use crate::http::engine::decision::Outcome;
use crate::http::response::cost::ResponseReport;
use crate::http::{Admission, Decision, RequestHead, RuleSet};
use crate::wait::BoxFuture;

pin_project! {
    /// The future of a [`RateLimit`](super::RateLimit) service.
    ///
    /// ```
    /// type Future = atomic_limiter::http::ResponseFuture<axum::Router, axum::body::Body>;
    /// ```
    pub struct ResponseFuture<S, In>
    where
        S: Service<Request<In>>,
    {
        #[pin]
        stage: Stage<S::Future, DeferredRequest<S, In>, S::Response>,
    }
}

pin_project! {
    #[project = StageProjection]
    enum Stage<F, D, R> {
        Forwarded { #[pin] future: F, admission: Admission },
        Refused { response: Option<Box<Response<Bytes>>> },
        Deferred { request: Box<D> },
        // The response waits until Redis has settled its charge.
        Settling { settlement: BoxFuture<'static, ()>, response: Option<Box<(R, Admission)>> },
    }
}

struct DeferredRequest<S, In> {
    rules: RuleSet,
    outcome: BoxFuture<'static, Outcome>,
    admission: Option<Admission>,
    service: S,
    request: Option<Request<In>>,
}

const POLLED_AGAIN: &str = "the future was polled after it had finished";

impl<S: Service<Request<In>>, In> ResponseFuture<S, In> {
    #[inline(always)]
    pub(super) fn from_future(future: S::Future, admission: Admission) -> Self {
        Self { stage: Stage::Forwarded { future, admission } }
    }

    pub(super) fn forward_request(
        admission: Admission,
        service: &mut S,
        mut request: Request<In>,
    ) -> Self {
        if let Some(status) = admission.get_status() {
            request.extensions_mut().insert(status);
        }
        Self::from_future(service.call(request), admission)
    }

    pub(super) fn from_response(response: Box<Response<Bytes>>) -> Self {
        Self { stage: Stage::Refused { response: Some(response) } }
    }

    #[cold]
    pub(super) fn from_deferred(
        rules: RuleSet,
        outcome: BoxFuture<'static, Outcome>,
        service: S,
        request: Request<In>,
    ) -> Self {
        let request = Box::new(DeferredRequest {
            rules,
            outcome,
            admission: None,
            service,
            request: Some(request),
        });
        Self { stage: Stage::Deferred { request } }
    }
}

impl<S: Service<Request<In>>, In> DeferredRequest<S, In> {
    #[inline(never)]
    fn poll_next_stage(
        &mut self,
        context: &mut Context<'_>,
    ) -> Poll<Result<ResponseFuture<S, In>, S::Error>> {
        if self.admission.is_none() {
            let outcome = ready!(self.outcome.as_mut().poll(context));
            match self.rules.conclude_decision(
                outcome,
                &RequestHead::from_request(self.request.as_ref().expect(POLLED_AGAIN)),
            ) {
                Decision::Granted(admission) => self.admission = Some(admission),
                Decision::Refused(response) => {
                    return Poll::Ready(Ok(ResponseFuture::from_response(response)));
                }
            }
        }
        ready!(self.service.poll_ready(context))?;
        let (admission, request) =
            self.admission.take().zip(self.request.take()).expect(POLLED_AGAIN);
        Poll::Ready(Ok(ResponseFuture::forward_request(admission, &mut self.service, request)))
    }
}

impl<S, In, Out> Future for ResponseFuture<S, In>
where
    S: Service<Request<In>, Response = Response<Out>>,
{
    type Output = Result<Response<ResponseBody<Out>>, S::Error>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let StageProjection::Forwarded { future, admission } =
            self.as_mut().project().stage.project()
        else {
            return self.poll_other_stage(context);
        };
        let mut response = ready!(future.poll(context))?;
        if admission.details.is_some() {
            return self.start_settlement(response, context);
        }
        admission.write_fields(response.headers_mut());
        Poll::Ready(Ok(response.map(|body| ResponseBody::from_inner(body, None))))
    }
}

impl<S, In, Out> ResponseFuture<S, In>
where
    S: Service<Request<In>, Response = Response<Out>>,
{
    #[inline(never)]
    fn start_settlement(
        mut self: Pin<&mut Self>,
        mut response: Response<Out>,
        context: &mut Context<'_>,
    ) -> Poll<<Self as Future>::Output> {
        let StageProjection::Forwarded { admission, .. } = self.as_mut().project().stage.project()
        else {
            unreachable!("the response is the inner service's")
        };
        let mut admission = std::mem::take(admission);
        let settlement = admission.start_settlement(|| ResponseReport::from_response(&response));
        admission.write_fields(response.headers_mut());
        let Some(settlement) = settlement else {
            return Poll::Ready(Ok(
                response.map(|body| ResponseBody::from_inner(body, admission.details))
            ));
        };
        self.set(Self {
            stage: Stage::Settling { settlement, response: Some(Box::new((response, admission))) },
        });
        self.poll_other_stage(context)
    }

    #[inline(never)]
    fn poll_other_stage(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<<Self as Future>::Output> {
        let next = match self.as_mut().project().stage.project() {
            StageProjection::Forwarded { .. } => unreachable!("`poll` has handled it"),
            StageProjection::Refused { response } => {
                return Poll::Ready(Ok(response
                    .take()
                    .expect(POLLED_AGAIN)
                    .map(ResponseBody::from_bytes)));
            }
            StageProjection::Deferred { request } => ready!(request.poll_next_stage(context))?,
            StageProjection::Settling { settlement, response } => {
                ready!(settlement.as_mut().poll(context));
                let (response, admission) = *response.take().expect(POLLED_AGAIN);
                return Poll::Ready(Ok(
                    response.map(|body| ResponseBody::from_inner(body, admission.details))
                ));
            }
        };
        self.set(next);
        self.poll(context)
    }
}
