import java.io.File;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.LongBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import org.apache.spark.network.shuffle.ExecutorDiskUtils;

/** The lengths and checksums of the blocks that `peer outputs` wrote into a directory. */
final class MapOutputs {
  static final int SUBDIRECTORY_COUNT = 64;

  record Block(String id, long length, long adler32) {}

  final String[] localDirs;
  private final List<LongBuffer> indexes = new ArrayList<>();
  private final List<LongBuffer> checksums = new ArrayList<>();

  MapOutputs(String directory) throws IOException {
    localDirs = new String[] {new File(directory).getCanonicalPath()};
    for (int map = 0; map == 0 || Files.exists(getPath(map, "index")); map++) {
      indexes.add(readLongs(getPath(map, "index")));
      checksums.add(readLongs(getPath(map, "checksum.ADLER32")));
    }
  }

  int getMapCount() {
    return indexes.size();
  }

  int getPartitionCount() {
    return indexes.get(0).limit() - 1;
  }

  Block getBlock(int map, int partition) {
    LongBuffer offsets = indexes.get(map);
    long length = offsets.get(partition + 1) - offsets.get(partition);
    return new Block("shuffle_0_" + map + "_" + partition, length, checksums.get(map).get(partition));
  }

  private Path getPath(int map, String extension) {
    String name = "shuffle_0_" + map + "_0." + extension;
    return Path.of(ExecutorDiskUtils.getFilePath(localDirs, SUBDIRECTORY_COUNT, name));
  }

  private static LongBuffer readLongs(Path path) throws IOException {
    return ByteBuffer.wrap(Files.readAllBytes(path)).asLongBuffer();
  }
}
