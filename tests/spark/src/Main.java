/** Runs a program and exits the JVM, which Spark's non-daemon threads would otherwise keep alive. */
final class Main {
  interface Program {
    void run(Options options) throws Exception;
  }

  private Main() {}

  /** Exits with status 0, or with status 1 and a stack trace if `program` throws. */
  static void runAndExit(String[] args, Program program) {
    try {
      program.run(new Options(args));
    } catch (Exception error) {
      error.printStackTrace();
      System.exit(1);
    }
    System.exit(0);
  }
}
