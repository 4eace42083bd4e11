import java.lang.instrument.ClassFileTransformer;
import java.lang.instrument.Instrumentation;
import java.security.ProtectionDomain;
import org.apache.spark.SparkEnv;
import org.apache.xbean.asm9.ClassReader;
import org.apache.xbean.asm9.ClassVisitor;
import org.apache.xbean.asm9.ClassWriter;
import org.apache.xbean.asm9.MethodVisitor;
import org.apache.xbean.asm9.Opcodes;
import org.apache.xbean.asm9.Type;

/**
 * A Java agent that makes a standalone cluster push, which Spark otherwise does only on YARN. For tests only.
 * It links to no Scala type, so it works with Scala 2.12 and 2.13.
 */
public final class PushAgent implements ClassFileTransformer {
  private static final String UTILS_CLASS = "org/apache/spark/util/Utils$";
  private static final String BACKEND_CLASS = "org/apache/spark/scheduler/SchedulerBackend";
  private static final String GET_SETTING_DESCRIPTOR = "(Ljava/lang/String;Ljava/lang/String;)Ljava/lang/String;";

  public static void premain(String options, Instrumentation instrumentation) {
    instrumentation.addTransformer(new PushAgent());
  }

  @Override
  public byte[] transform(ClassLoader loader, String className, Class<?> type, ProtectionDomain domain, byte[] bytes) {
    if (!UTILS_CLASS.equals(className) && !BACKEND_CLASS.equals(className)) return null;
    ClassReader reader = new ClassReader(bytes);
    ClassWriter writer = new ClassWriter(reader, ClassWriter.COMPUTE_MAXS);
    reader.accept(new ClassVisitor(Opcodes.ASM9, writer) {
      @Override
      public MethodVisitor visitMethod(int access, String name, String descriptor, String signature, String[] thrown) {
        MethodVisitor visitor = super.visitMethod(access, name, descriptor, signature, thrown);
        return switch (name) {
          case "isPushBasedShuffleEnabled" -> replaceMasterLookup(visitor);
          case "getShufflePushMergerLocations" -> replaceEmptyResult(visitor, descriptor);
          default -> visitor;
        };
      }
    }, 0);
    return writer.toByteArray();
  }

  /** Makes this method's lookup of `spark.master` yield "yarn". Its other conditions still apply. */
  private static MethodVisitor replaceMasterLookup(MethodVisitor visitor) {
    return new MethodVisitor(Opcodes.ASM9, visitor) {
      @Override
      public void visitMethodInsn(int opcode, String owner, String name, String descriptor, boolean isInterface) {
        super.visitMethodInsn(opcode, owner, name, descriptor, isInterface);
        if (name.equals("get") && descriptor.equals(GET_SETTING_DESCRIPTOR)) {
          super.visitInsn(Opcodes.POP);
          super.visitLdcInsn("yarn");
        }
      }
    };
  }

  /** Replaces the empty sequence that this method returns with the result of {@link #getMergerLocations}. */
  private static MethodVisitor replaceEmptyResult(MethodVisitor visitor, String methodDescriptor) {
    return new MethodVisitor(Opcodes.ASM9, visitor) {
      @Override
      public void visitInsn(int opcode) {
        if (opcode == Opcodes.ARETURN) {
          super.visitVarInsn(Opcodes.ILOAD, 1);
          super.visitMethodInsn(Opcodes.INVOKESTATIC, "PushAgent", "getMergerLocations",
              "(Ljava/lang/Object;I)Ljava/lang/Object;", false);
          super.visitTypeInsn(Opcodes.CHECKCAST, Type.getReturnType(methodDescriptor).getInternalName());
        }
        super.visitInsn(opcode);
      }
    };
  }

  /** Returns every host that has an executor, up to `partitionCount`. */
  public static Object getMergerLocations(Object emptySequence, int partitionCount)
      throws ReflectiveOperationException {
    // Reflection on SparkEnv fails in Spark 4.3: one of its signatures needs a class that is not installed.
    Object master = SparkEnv.get().blockManager().master();
    Object excludedHosts = emptySequence.getClass().getMethod("toSet").invoke(emptySequence);
    Class<?> setType = Class.forName("scala.collection.immutable.Set");
    return master.getClass().getMethod("getShufflePushMergerLocations", int.class, setType)
        .invoke(master, partitionCount, excludedHosts);
  }
}
