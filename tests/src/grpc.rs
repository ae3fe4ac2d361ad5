//! A real gRPC client for the echo service that every host offers.

use std::net::SocketAddr;

use axum::body::Body;
use futures_util::{Stream, future::BoxFuture};
use http::uri::PathAndQuery;
use hyper::body::Incoming;
use tonic::{Request, Response, Status, Streaming, client::Grpc};
use tonic_prost::ProstCodec;
use tower::util::BoxService;

use crate::client::{Http2, connect_http2};

type Transport =
    BoxService<http::Request<tonic::body::Body>, http::Response<Incoming>, hyper::Error>;

/// It has no timer of its own, so a `grpc-timeout` is enforced only by what it calls.
pub struct GrpcClient {
    grpc: Grpc<Transport>,
    metadata: Vec<(&'static str, String)>,
}

impl GrpcClient {
    pub async fn connect(address: SocketAddr, authority: &str) -> Self {
        Self::over(connect_http2(address).await, authority)
    }

    pub fn over(mut sender: Http2, authority: &str) -> Self {
        let send = move |request: http::Request<_>| -> BoxFuture<'static, _> {
            Box::pin(sender.send_request(request.map(Body::new)))
        };
        let origin = format!("http://{authority}").parse().expect("an authority");
        let grpc = Grpc::with_origin(BoxService::new(tower::service_fn(send)), origin);
        Self { grpc, metadata: Vec::new() }
    }

    pub fn with(mut self, name: &'static str, value: &str) -> Self {
        self.metadata.push((name, value.to_owned()));
        self
    }

    pub async fn echo(self, text: &str) -> Result<Response<String>, Status> {
        self.unary("/test.Echo/Unary", text.to_owned()).await
    }

    pub async fn unary<In, Out>(mut self, path: &str, message: In) -> Result<Response<Out>, Status>
    where
        In: prost::Message + 'static,
        Out: prost::Message + Default + 'static,
    {
        let request = self.request(message);
        self.grpc.unary(request, path.parse().expect("a path"), ProstCodec::default()).await
    }

    pub async fn echo_stream(
        mut self,
        messages: impl Stream<Item = String> + Send + 'static,
    ) -> Result<Response<Streaming<String>>, Status> {
        let (request, path) =
            (self.request(messages), PathAndQuery::from_static("/test.Echo/Bidi"));
        self.grpc.streaming(request, path, ProstCodec::default()).await
    }

    fn request<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        for (name, value) in &self.metadata {
            request.metadata_mut().insert(*name, value.parse().expect("a metadata value"));
        }
        request
    }
}
