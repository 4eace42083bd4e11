import java.io.IOException;
import java.io.InputStream;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardCopyOption;
import java.util.List;
import java.util.stream.Stream;
import org.apache.spark.SparkConf;
import org.apache.spark.io.CompressionCodec$;
import org.apache.spark.security.CryptoStreamUtils;
import org.apache.spark.sql.Dataset;
import org.apache.spark.sql.Row;
import org.apache.spark.sql.SparkSession;

/** Keeps the map output of a real Spark job, or decodes croupier's files with Spark's streams. */
public final class MapFiles {
  private static final List<String> CODECS = List.of("lz4", "zstd", "snappy", "lzf", "none");

  /** Runs one map task that hashes the ids 0 to 99,999 and their decimal strings into 4 partitions. */
  private static void writeMapOutput(Path directory, String codec) throws IOException {
    Path localDirectory = Files.createTempDirectory(directory, "local");
    SparkConf conf = new SparkConf()
        .setMaster("local[1]")
        .setAppName("files")
        .set("spark.ui.enabled", "false")
        .set("spark.local.dir", localDirectory.toString())
        .set("spark.sql.adaptive.enabled", "false")
        .set("spark.shuffle.compress", String.valueOf(!codec.equals("none")))
        .set("spark.io.compression.codec", codec.equals("none") ? "lz4" : codec);
    try (SparkSession spark = SparkSession.builder().config(conf).getOrCreate()) {
      Dataset<Row> rows = spark.range(0, 100_000, 1, 1).selectExpr("id", "CAST(id AS STRING) AS text");
      Dataset<Row> shuffled = rows.repartition(4, rows.col("id"), rows.col("text"));
      shuffled.queryExecution().toRdd().count();
      for (Path file : listFiles(localDirectory)) {
        if (!file.getFileName().toString().startsWith("shuffle_")) continue;
        Path outputDirectory = directory.resolve(codec).resolve(file.getParent().getFileName());
        Files.copy(file, Files.createDirectories(outputDirectory).resolve(file.getFileName()));
      }
      // Spark deletes a shuffle's files once it is unreachable.
      java.lang.ref.Reference.reachabilityFence(shuffled);
    }
  }

  private static void decodeFile(Path file, String codec) throws IOException {
    SparkConf conf = new SparkConf(false);
    Path keyFile = Path.of(file + ".key");
    InputStream stream = Files.newInputStream(file);
    if (Files.exists(keyFile)) {
      stream = CryptoStreamUtils.createCryptoInputStream(stream, conf, Files.readAllBytes(keyFile));
    }
    if (!codec.equals("none")) {
      stream = CompressionCodec$.MODULE$.createCodec(conf, codec).compressedInputStream(stream);
    }
    try (InputStream decoded = stream) {
      Files.copy(decoded, Path.of(file + ".plain"), StandardCopyOption.REPLACE_EXISTING);
    }
  }

  private static List<Path> listFiles(Path directory) throws IOException {
    try (Stream<Path> paths = Files.walk(directory)) {
      return paths.filter(Files::isRegularFile).toList();
    }
  }

  public static void main(String[] args) throws IOException {
    Options options = new Options(args);
    String writeDirectory = options.getString("write", null);
    String readDirectory = options.getString("read", null);
    if ((writeDirectory == null) == (readDirectory == null)) {
      throw new IllegalArgumentException("expected exactly one of --write and --read");
    }
    for (String codec : CODECS) {
      if (writeDirectory != null) {
        writeMapOutput(Path.of(writeDirectory), codec);
        continue;
      }
      for (Path file : listFiles(Path.of(readDirectory))) {
        if (file.toString().endsWith("." + codec)) decodeFile(file, codec);
      }
    }
  }
}
