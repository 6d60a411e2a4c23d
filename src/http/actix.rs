//! The actix-web shell around a rule set. [`RateLimitMiddleware`] has an example.

mod convert;

use std::future::{Ready, ready};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};

use actix_web::Error;
use actix_web::body::{BodySize, BoxBody, EitherBody, MessageBody};
use actix_web::dev::{Service, ServiceRequest, ServiceResponse, Transform, forward_ready};
use actix_web::{HttpMessage, HttpResponse};
use bytes::Bytes;
use pin_project_lite::pin_project;

use self::convert::{ConvertedHead, CopyExtension, convert_refusal};
use super::engine::admission::AdmissionDetails;
use super::engine::decision::Progress;
use super::response::cost::{ResponseReport, find_status};
use super::{Admission, Decision, RuleSet};

/// Limits the requests to an actix-web app. Build the [`RuleSet`] outside `HttpServer::new`, so that
/// all workers share it.
///
/// ```no_run
/// use actix_web::{App, HttpServer, web};
/// use atomic_limiter::http::{RuleSet, actix::RateLimitMiddleware};
///
/// # async fn serve() -> Result<(), Box<dyn std::error::Error>> {
/// let rules = RuleSet::from_config(toml::from_str("rule = [{ path = '/**', rate = '60/m', key = 'ip' }]")?)?;
/// let create_app = move || App::new().wrap(RateLimitMiddleware::new(rules.clone())).route("/", web::get().to(async || "hello"));
/// HttpServer::new(create_app).bind("127.0.0.1:3000")?.run().await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct RateLimitMiddleware {
    rules: RuleSet,
    extensions: Vec<CopyExtension>,
}

impl RateLimitMiddleware {
    /// A middleware that applies `rules`. [`RateLimitMiddleware`] has an example.
    pub fn new(rules: RuleSet) -> Self {
        Self { rules, extensions: Vec::new() }
    }

    /// Lets the rules' closures see the request extension of type `T`, such as a customer's plan.
    /// [`Attributes`](super::Attributes) need no such call.
    ///
    /// ```
    /// use atomic_limiter::http::{RuleSet, actix::RateLimitMiddleware};
    ///
    /// #[derive(Clone)]
    /// struct Customer(String);
    ///
    /// fn create_middleware(rules: RuleSet) -> RateLimitMiddleware {
    ///     RateLimitMiddleware::new(rules).with_extension::<Customer>()
    /// }
    /// ```
    #[must_use]
    pub fn with_extension<T: Clone + Send + Sync + 'static>(mut self) -> Self {
        self.extensions.push(convert::copy_extension::<T>);
        self
    }
}

impl<S, B> Transform<S, ServiceRequest> for RateLimitMiddleware
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error> + 'static,
    B: MessageBody + 'static,
{
    type Response = ServiceResponse<EitherBody<B>>;
    type Error = Error;
    type Transform = RateLimitService<S>;
    type InitError = ();
    type Future = Ready<Result<RateLimitService<S>, ()>>;

    fn new_transform(&self, service: S) -> Self::Future {
        ready(Ok(RateLimitService { inner: Rc::new(service), middleware: Rc::new(self.clone()) }))
    }
}

/// The service that a [`RateLimitMiddleware`] makes. See there for an example.
#[derive(Debug)]
pub struct RateLimitService<S> {
    inner: Rc<S>,
    middleware: Rc<RateLimitMiddleware>,
}

impl<S, B> Service<ServiceRequest> for RateLimitService<S>
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error> + 'static,
    B: MessageBody + 'static,
{
    type Response = ServiceResponse<EitherBody<B>>;
    type Error = Error;
    type Future = ResponseFuture<S::Future, B>;

    forward_ready!(inner);

    #[inline]
    fn call(&self, request: ServiceRequest) -> Self::Future {
        let RateLimitMiddleware { rules, extensions } = &*self.middleware;
        // One version of the rules chooses what to convert and decides, even during a reload.
        let progress = rules.with_rules(|rules| {
            let head = ConvertedHead::from_inputs(&request, &rules.inputs, extensions)?;
            Some(rules.start_decision(&head.as_head(&request)))
        });
        match progress {
            Some(Progress::Decided(Ok(admission))) if admission.details.is_none() => {
                ResponseFuture {
                    stage: Stage::Forwarded { future: self.inner.call(request), admission },
                }
            }
            progress => {
                let future = continue_request(
                    Rc::clone(&self.inner),
                    Rc::clone(&self.middleware),
                    progress,
                    request,
                );
                ResponseFuture { stage: Stage::Continued { future: Box::pin(future) } }
            }
        }
    }
}

type ResponseResult<B> = Result<ServiceResponse<EitherBody<B>>, Error>;

pin_project! {
    /// The future of a [`RateLimitService`].
    pub struct ResponseFuture<F, B> {
        #[pin]
        stage: Stage<F, B>,
    }
}

pin_project! {
    #[project = StageProjection]
    enum Stage<F, B> {
        Forwarded { #[pin] future: F, admission: Admission },
        Continued { future: Pin<Box<dyn Future<Output = ResponseResult<B>>>> },
    }
}

impl<F: Future<Output = Result<ServiceResponse<B>, Error>>, B> Future for ResponseFuture<F, B> {
    type Output = ResponseResult<B>;

    #[inline]
    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        match self.project().stage.project() {
            StageProjection::Forwarded { future, admission } => {
                future.poll(context).map_ok(|mut response| {
                    admission.write_fields(response.headers_mut());
                    response.map_into_left_body()
                })
            }
            StageProjection::Continued { future } => future.as_mut().poll(context),
        }
    }
}

/// For a request that is refused, waits, or has more than fields to keep. `progress` is `None` if its head is invalid.
async fn continue_request<S, B>(
    inner: Rc<S>,
    middleware: Rc<RateLimitMiddleware>,
    progress: Option<Progress>,
    request: ServiceRequest,
) -> ResponseResult<B>
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error>,
    B: MessageBody + 'static,
{
    let outcome = match progress {
        Some(Progress::Decided(outcome)) => Some(outcome),
        Some(Progress::Deferred { outcome, .. }) => Some(outcome.await),
        None => None,
    };
    let decision = outcome.and_then(|outcome| match outcome {
        Ok(admission) if !admission.has_refusals() => Some(Decision::Granted(admission)),
        outcome => {
            let head = ConvertedHead::from_request(&request, &middleware.extensions)?;
            Some(middleware.rules.conclude_decision(outcome, &head.as_head(&request)))
        }
    });
    let mut admission = match decision {
        Some(Decision::Granted(admission)) => admission,
        Some(Decision::Refused(refusal)) => {
            return Ok(request.into_response(convert_refusal(*refusal)).map_into_right_body());
        }
        None => {
            return Ok(request
                .into_response(HttpResponse::BadRequest().finish())
                .map_into_right_body());
        }
    };
    if let Some(status) = admission.get_status() {
        request.extensions_mut().insert(status);
    }
    let result = inner.call(request).await;
    if let Some(settlement) = admission.start_settlement(|| read_report(&result)) {
        settlement.await;
    }
    let mut response = result?;
    admission.write_fields(response.headers_mut());
    Ok(match admission.details {
        None => response.map_into_left_body(),
        details => response
            .map_body(|_, body| EitherBody::right(BoxBody::new(HoldingBody { body, details }))),
    })
}

fn read_report<B>(result: &Result<ServiceResponse<B>, Error>) -> ResponseReport {
    let response = match result {
        Ok(response) => response.response(),
        // An error becomes a response further out, with this status.
        Err(error) => {
            let status = Some(error.as_response_error().status_code().as_u16());
            return ResponseReport { status, cost: None, streamed_cost: None };
        }
    };
    let status = find_status(response.status().as_u16(), |name| {
        Some(response.headers().get(name)?.as_bytes())
    });
    let extensions = response.extensions();
    ResponseReport {
        status,
        cost: extensions.get().copied(),
        streamed_cost: extensions.get().cloned(),
    }
}

pin_project! {
    /// Keeps a request in flight, and its charges unsettled, until the body ends or is dropped.
    struct HoldingBody<B> {
        #[pin]
        body: B,
        details: Option<Box<AdmissionDetails>>,
    }
}

impl<B: MessageBody> MessageBody for HoldingBody<B> {
    type Error = B::Error;

    fn size(&self) -> BodySize {
        self.body.size()
    }

    fn poll_next(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Bytes, B::Error>>> {
        let this = self.project();
        let chunk = this.body.poll_next(context);
        this.details.take_if(|_| matches!(chunk, Poll::Ready(None | Some(Err(_)))));
        chunk
    }
}
