package croupier.yarn;

import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStream;
import java.io.InputStreamReader;
import java.io.OutputStream;
import java.net.HttpURLConnection;
import java.net.Proxy;
import java.net.URI;
import java.net.URISyntaxException;
import java.nio.charset.StandardCharsets;

/** A client of croupier's admin endpoint. A method throws {@link IOException} if a retry may succeed. */
final class AdminClient {
  private static final int TIMEOUT_MS = 10_000;
  /** croupier resets a connection with a much longer body, which would look like a temporary failure. */
  private static final int MAX_BODY_LENGTH = 4096;

  /** The request is invalid for its application, so a retry would fail too. */
  static final class RejectedException extends IOException {
    private static final long serialVersionUID = 1;

    RejectedException(String message) {
      super(message);
    }
  }

  private final URI baseUrl;
  /** Null without authentication. */
  private final String serviceSecret;

  AdminClient(URI baseUrl, String serviceSecret) {
    this.baseUrl = baseUrl;
    this.serviceSecret = serviceSecret;
  }

  /** Returns the URL of the endpoint at {@code address}, which is {@code HOST:PORT}. */
  static URI parseAddress(String address) throws IOException {
    try {
      URI url = new URI("http://" + address);
      if (url.getPort() > 0 && url.getPath().isEmpty()) return url;
      throw new URISyntaxException(address, "no port, or a path");
    } catch (URISyntaxException error) {
      throw new IOException("expected the admin endpoint as HOST:PORT, got \"" + address + "\"", error);
    }
  }

  void checkLiveness() throws IOException {
    checkResponse(openRequest("GET", "/livez"));
  }

  void putSecret(String appId, byte[] serviceData) throws IOException {
    if (serviceData.length > MAX_BODY_LENGTH) {
      throw new RejectedException("its service data is over the limit of " + MAX_BODY_LENGTH + " bytes");
    }
    HttpURLConnection request = openRequest("PUT", "/apps/" + appId);
    request.setRequestProperty("Content-Type", "application/octet-stream");
    request.setDoOutput(true);
    try (OutputStream body = request.getOutputStream()) {
      body.write(serviceData);
    }
    checkResponse(request);
  }

  /** Leaves the files to the NodeManager, which deletes them as their owner. */
  void removeApp(String appId) throws IOException {
    HttpURLConnection request = openRequest("DELETE", "/apps/" + appId + "?force=true&keep_files=true");
    // The NodeManager reports the end of every application, including those that never used the service.
    if (request.getResponseCode() == HttpURLConnection.HTTP_NOT_FOUND) {
      request.disconnect();
    } else {
      checkResponse(request);
    }
  }

  private HttpURLConnection openRequest(String method, String path) throws IOException {
    HttpURLConnection request = (HttpURLConnection) baseUrl.resolve(path).toURL().openConnection(Proxy.NO_PROXY);
    request.setRequestMethod(method);
    request.setInstanceFollowRedirects(false);
    request.setConnectTimeout(TIMEOUT_MS);
    request.setReadTimeout(TIMEOUT_MS);
    if (serviceSecret != null) request.setRequestProperty("Authorization", "Bearer " + serviceSecret);
    return request;
  }

  private static void checkResponse(HttpURLConnection request) throws IOException {
    try {
      int status = request.getResponseCode();
      if (status / 100 == 2) return;
      String message =
          request.getRequestMethod() + " " + request.getURL() + " returned " + status + ": " + readReason(request);
      throw status == HttpURLConnection.HTTP_BAD_REQUEST ? new RejectedException(message) : new IOException(message);
    } finally {
      request.disconnect();
    }
  }

  private static String readReason(HttpURLConnection request) throws IOException {
    InputStream body = request.getErrorStream();
    if (body == null) return request.getResponseMessage();
    return new BufferedReader(new InputStreamReader(body, StandardCharsets.UTF_8)).readLine();
  }
}
