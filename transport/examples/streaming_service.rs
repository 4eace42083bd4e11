//! A service with a unary method, a streamed reply and a file download, and its client.

use std::error::Error;
use std::time::Duration;

use croupier_transport::{Body, Code, ManagedBuffer, Reply, Request, Response, RpcHandler, TransportContext};
use futures::{StreamExt, TryStreamExt, stream};

#[derive(Clone)]
struct Service {
    file: ManagedBuffer,
}

impl RpcHandler for Service {
    fn receive_call(&mut self, request: Request) -> Reply<Response> {
        match &*request.method {
            "greet" => Reply::later(async move {
                let name = request.body.into_bytes(1024).await?;
                Ok(Response::new(format!("hello, {}", String::from_utf8_lossy(&name))))
            }),
            // An endless reply. It is produced only as fast as the client reads, and dropped when the client drops it.
            "count" => {
                let numbers = stream::iter(1_u64..).map(|number| Ok(number.to_string()));
                Reply::ok(Response::new(Body::from_stream(numbers)))
            }
            // The file is sent by `sendfile`.
            "download" => Reply::ok(Response::new(self.file.clone())),
            method => Reply::fail(Code::Unimplemented, format_args!("there is no method {method}")),
        }
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let service = Service { file: ManagedBuffer::open(std::env::current_exe()?)? };
    let context = TransportContext::default();
    let server = context.server().bind("127.0.0.1:0", move |_| service.clone()).await?;

    let client = context.client_factory().client(&server.peer_addr()).await?;
    let client = client.with_timeout(Duration::from_secs(30));

    let greeting = client.send_call(Request::new("greet", "world")).await?.body.into_bytes(2048).await?;
    println!("{}", str::from_utf8(&greeting)?);

    let mut numbers = client.send_call(Request::new("count", Body::empty())).await?.body.take(3);
    while let Some(number) = numbers.try_next().await? {
        println!("{}", str::from_utf8(&number)?);
    }
    drop(numbers);

    let directory = tempfile::tempdir()?;
    let response = client.send_call(Request::new("download", Body::empty())).await?;
    println!("downloaded {} bytes", response.body.save_as(directory.path().join("copy")).await?);

    if let Err(error) = client.send_call(Request::new("missing", Body::empty())).await {
        println!("{:?}", error.code());
    }
    Ok(())
}
