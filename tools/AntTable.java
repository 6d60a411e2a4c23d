// Writes tests/it/data/ant.txt from Spring's AntPathMatcher (Debian's libspring-core-java):
//
//   java -cp /usr/share/java/spring3-core.jar:/usr/share/java/commons-logging.jar \
//     tools/AntTable.java > tests/it/data/ant.txt
import org.springframework.util.AntPathMatcher;

public final class AntTable {
  public static void main(String[] arguments) {
    String[] patterns = ("/ /** /a /a/ /* /a/* /a/** /a/*/z /a/**/z /**/z /**/b/** /a/**/b/**/z /? /a? /a/?/z /*.html "
        + "/**/*.html /a/b*z /{x} /a/{x} /a/{x}/z /a/{x:[0-9]+} /a/{x:\\d{2}} /a/{x:b|12} /a/v{x}.{y} /a.html").split(" ");
    String[] paths = ("/ /a /A /ab /z /a.html /axhtml /a/b /a/z /a/12 /a/123 /a/bz /a/bxz /a/v1.2 /a/b.html /a/b/z "
        + "/a/bb/z /a/b/c/z /a/x/b/y/z /x/b /a/ /a/b/ /a/b/z/ //a /a//b /a//z").split(" ");
    System.out.println(String.join(" ", paths));
    for (String pattern : patterns) {
      StringBuilder row = new StringBuilder();
      for (String path : paths) row.append(new AntPathMatcher().match(pattern, path) ? 'Y' : '.');
      System.out.println(row + " " + pattern);
    }
  }
}
