import java.io.File;
import java.io.IOException;
import java.io.InputStream;
import java.io.OutputStream;
import java.util.ArrayList;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.UUID;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.zip.Adler32;
import java.util.zip.CheckedInputStream;
import org.apache.spark.network.buffer.ManagedBuffer;
import org.apache.spark.network.sasl.SecretKeyHolder;
import org.apache.spark.network.shuffle.BlockFetchingListener;
import org.apache.spark.network.shuffle.DownloadFile;
import org.apache.spark.network.shuffle.DownloadFileManager;
import org.apache.spark.network.shuffle.ExternalBlockStoreClient;
import org.apache.spark.network.shuffle.SimpleDownloadFile;
import org.apache.spark.network.shuffle.protocol.ExecutorShuffleInfo;
import org.apache.spark.network.util.TransportConf;

/** Fetches partitions with Spark's client, in requests that are sized as a reduce task sizes them. */
final class ReduceClient {
  private static final String HOST = "127.0.0.1";
  private static final String EXECUTOR_ID = "exec";
  private static final long MAX_BYTES_IN_FLIGHT = 48 << 20;
  private static final long REGISTRATION_TIMEOUT_MS = 5000;

  /** What is checked of each fetched block. */
  enum Verification { LENGTH, LENGTH_AND_CHECKSUM }

  /** Blocks by id, and their total length. */
  record Request(Map<String, MapOutputs.Block> blocks, long bytes) {}

  private final MapOutputs outputs;
  private final int port;
  private final long maxBytesInMemory;
  private final ExternalBlockStoreClient client;

  /** Registers `outputs` with the service at the port in `options`, unless `--register` is false. */
  ReduceClient(Options options, MapOutputs outputs) throws IOException, InterruptedException {
    this.outputs = outputs;
    port = (int) options.getLong("port", 7337);
    maxBytesInMemory = options.getLong("to-disk-over", 200 << 20);
    SecretKeyHolder secrets = options.createSecretKeyHolder();
    client = new ExternalBlockStoreClient(
        options.createTransportConf(), secrets, secrets != null, REGISTRATION_TIMEOUT_MS);
    client.init(options.getString("app", "app"));
    if (options.getString("register", "true").equals("false")) return;
    client.registerWithShuffleServer(HOST, port, EXECUTOR_ID, new ExecutorShuffleInfo(
        outputs.localDirs, MapOutputs.SUBDIRECTORY_COUNT, "org.apache.spark.shuffle.sort.SortShuffleManager"));
  }

  /** Splits the non-empty blocks of `partition` into requests of about a fifth of the in-flight limit. */
  List<Request> planRequests(int partition, int[] mapOrder) {
    List<Request> requests = new ArrayList<>();
    Map<String, MapOutputs.Block> pendingBlocks = new LinkedHashMap<>();
    long pendingBytes = 0;
    for (int map : mapOrder) {
      MapOutputs.Block block = outputs.getBlock(map, partition);
      if (block.length() == 0) continue;
      pendingBlocks.put(block.id(), block);
      pendingBytes += block.length();
      if (pendingBytes >= MAX_BYTES_IN_FLIGHT / 5) {
        requests.add(new Request(pendingBlocks, pendingBytes));
        pendingBlocks = new LinkedHashMap<>();
        pendingBytes = 0;
      }
    }
    if (pendingBytes > 0) requests.add(new Request(pendingBlocks, pendingBytes));
    return requests;
  }

  /** Sends `requests` in order, within the in-flight limit, and returns when all have succeeded. */
  void runRequests(List<Request> requests, Verification verification) {
    List<CompletableFuture<Void>> responses = new ArrayList<>();
    long bytesInFlight = 0;
    int oldestIndex = 0;
    for (Request request : requests) {
      while (bytesInFlight > 0 && bytesInFlight + request.bytes > MAX_BYTES_IN_FLIGHT) {
        responses.get(oldestIndex).join();
        bytesInFlight -= requests.get(oldestIndex).bytes;
        oldestIndex++;
      }
      responses.add(sendRequest(request, verification));
      bytesInFlight += request.bytes;
    }
    responses.forEach(CompletableFuture::join);
  }

  private CompletableFuture<Void> sendRequest(Request request, Verification verification) {
    CompletableFuture<Void> completion = new CompletableFuture<>();
    AtomicInteger remainingCount = new AtomicInteger(request.blocks.size());
    BlockFetchingListener listener = new BlockFetchingListener() {
      @Override
      public void onBlockFetchSuccess(String id, ManagedBuffer data) {
        try {
          verifyBlock(request.blocks.get(id), data, verification);
          if (remainingCount.decrementAndGet() == 0) completion.complete(null);
        } catch (IOException | RuntimeException error) {
          completion.completeExceptionally(error);
        }
      }

      @Override
      public void onBlockFetchFailure(String id, Throwable cause) {
        completion.completeExceptionally(new IOException("failed to fetch " + id, cause));
      }
    };
    DownloadFileManager fileManager = request.bytes > maxBytesInMemory ? createFileManager() : null;
    client.fetchBlocks(HOST, port, EXECUTOR_ID, request.blocks.keySet().toArray(new String[0]), listener, fileManager);
    return completion;
  }

  private DownloadFileManager createFileManager() {
    return new DownloadFileManager() {
      @Override
      public DownloadFile createTempFile(TransportConf conf) {
        return new SimpleDownloadFile(new File(outputs.localDirs[0], "download_" + UUID.randomUUID()), conf);
      }

      /** Returning false makes the client delete the file after the listener returns. */
      @Override
      public boolean registerTempFileToClean(DownloadFile file) {
        return false;
      }
    };
  }

  private static void verifyBlock(MapOutputs.Block expected, ManagedBuffer data, Verification verification)
      throws IOException {
    if (data.size() != expected.length()) {
      throw new IOException(expected.id() + " has " + data.size() + " bytes, expected " + expected.length());
    }
    if (verification == Verification.LENGTH) return;
    Adler32 checksum = new Adler32();
    try (InputStream stream = new CheckedInputStream(data.createInputStream(), checksum)) {
      stream.transferTo(OutputStream.nullOutputStream());
    }
    if (checksum.getValue() != expected.adler32()) throw new IOException(expected.id() + " has the wrong content");
  }
}
